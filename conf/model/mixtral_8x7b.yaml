defaults: [mistral_7b, _self_]
name: mixtral_8x7b
path: mistralai/Mixtral-8x7B-Instruct-v0.1
architecture:
  model_type: mixtral
  vocab_size: 32000
  num_local_experts: 8
  num_experts_per_tok: 2
  router_aux_loss_coef: 0.02

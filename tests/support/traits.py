"""A model with every operator, at real head sizes."""

from ops.traits import DeltaNet, Experts, Heads, Traits

MODEL = Traits(
    precision="bf16",
    pack_tokens=2048,
    width=256,
    mlp_width=384,
    activation="silu",
    norm_eps=0.1,
    zero_centred_norms=False,
    heads=Heads(8, 2, 128, 128),
    rotary_scale=1.0,
    sliding_window=True,
    dropout=0.0,
    tower=Heads(4, 4, 72, 72),
    experts=Experts(8, 2, 96),
    delta_net=DeltaNet(Heads(4, 2, 128), 128, 4),
)

defaults:
  - _self_
  - override /ops_implementation@_global_.ops_implementation: portable
device: cpu

defaults:
  - _self_
  - override /ops_implementation@_global_.ops_implementation: cuda
device: cuda

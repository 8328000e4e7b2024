# @package _global_
checkpoint: null

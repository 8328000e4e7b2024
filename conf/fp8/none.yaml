# @package _global_
fp8: null

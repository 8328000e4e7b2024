tp: 8

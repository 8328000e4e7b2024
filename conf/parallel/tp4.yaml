tp: 4

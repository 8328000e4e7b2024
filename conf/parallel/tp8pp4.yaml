tp: 8
pp: 4

pp: 2

cp: 2

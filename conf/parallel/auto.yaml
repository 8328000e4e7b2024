search: true

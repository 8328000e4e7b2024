# Generated pictures and captions, until data.path names your own file.
path: null

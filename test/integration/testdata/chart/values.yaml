daemonSet: true
tag: 1

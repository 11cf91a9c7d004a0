hostNetwork: true
replicas: 1
allowRegate: true
readNamespaces: [network]
checkEndpoints:
  - {url: "http://127.0.0.1:5001", secret: monitor}
  - {url: "https://unused.example.com", secret: does-not-exist}

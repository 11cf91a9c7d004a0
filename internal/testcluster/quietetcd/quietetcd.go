// Package quietetcd keeps the apiserver's etcd client from warning of each request
// that a shutdown cancels. The apiserver makes that client's logger from etcd's
// defaults while it is initialized, and cannot be given another. This package is
// initialized earlier: Go takes packages whose imports are ready in the order of their paths.
package quietetcd

import "go.etcd.io/etcd/client/pkg/v3/logutil"

func init() { logutil.DefaultZapLoggerConfig.OutputPaths = nil }

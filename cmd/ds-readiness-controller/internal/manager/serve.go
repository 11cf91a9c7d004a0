package manager

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/component-base/metrics/legacyregistry"
	_ "k8s.io/component-base/metrics/prometheus/clientgo"  // request and leader election metrics
	_ "k8s.io/component-base/metrics/prometheus/workqueue" // queue metrics
	"k8s.io/klog/v2"
)

// serve starts the metrics and health endpoints, which may share an address.
func (m *manager) serve(ctx context.Context) (stop func(), err error) {
	muxes := map[string]*http.ServeMux{m.MetricsAddress: http.NewServeMux(), m.HealthAddress: http.NewServeMux()}
	metrics, health := muxes[m.MetricsAddress], muxes[m.HealthAddress]
	metrics.Handle("GET /metrics", promhttp.HandlerFor(prometheus.Gatherers{m.registry, legacyregistry.DefaultGatherer}, promhttp.HandlerOpts{}))
	if m.Profiling {
		metrics.HandleFunc("GET /debug/pprof/", pprof.Index)
		metrics.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	}
	health.HandleFunc("GET /healthz", probe(func() bool { return true }))
	health.HandleFunc("GET /readyz", probe(m.ready.Load))

	var servers []*http.Server
	stop = func() {
		for _, server := range servers {
			_ = server.Close() // nothing is lost with a scrape
		}
	}
	for address, mux := range muxes {
		if address == "0" || address == "" {
			continue
		}
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
		if err != nil {
			stop()
			return nil, fmt.Errorf("%w; give --metrics-bind-address and --health-probe-bind-address a free HOST:PORT, or 0 for none", err)
		}
		server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
		servers = append(servers, server)
		klog.FromContext(ctx).Info("Serving", "address", listener.Addr().String())
		go func() {
			if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
				klog.FromContext(ctx).Error(err, "Stopped serving", "address", address)
			}
		}()
	}
	return stop, nil
}

func probe(passes func() bool) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if !passes() {
			http.Error(w, "waiting for the apiserver", http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok") // the prober may have left
	}
}

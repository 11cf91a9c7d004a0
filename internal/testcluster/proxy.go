package testcluster

import (
	"context"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync"
	"time"

	"k8s.io/client-go/rest"
)

// Fault is what a proxy does to one request.
type Fault string

// The faults.
const (
	NoFault   Fault = ""
	Throttle  Fault = "429"
	FailEarly Fault = "500"
	// LoseReply lets a request take effect, and then drops its stream.
	LoseReply Fault = "lost reply"
	// FailLate lets a request take effect, and then answers 500.
	FailLate Fault = "500 after the write"
	// Delay passes a request on after [DelayedBy], as a slow webhook would.
	Delay Fault = "delay"
	// FailSlowly answers 500 after [DelayedBy], as for a webhook that times out.
	FailSlowly Fault = "slow 500"
)

// DelayedBy is how long [Delay] and [FailSlowly] hold a request.
const DelayedBy = 3 * time.Second

// Proxy stands on loopback between the controller and the apiserver.
type Proxy struct {
	flag    string
	forward *httputil.ReverseProxy

	mu        sync.Mutex
	intercept func(*http.Request) Fault
	watches   context.Context
	cut       context.CancelFunc
	expired   time.Time
}

// Proxy starts a proxy that passes everything on until told otherwise.
func (c *Cluster) Proxy() *Proxy {
	c.T.Helper()
	target, err := url.Parse(c.Admin().Host)
	c.Must(err)
	// The controller's own token is passed on.
	transport, err := rest.TransportFor(rest.AnonymousClientConfig(c.Admin()))
	c.Must(err)
	silent := log.New(io.Discard, "", 0)
	p := &Proxy{forward: &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(target) }, Transport: transport, FlushInterval: -1, ErrorLog: silent,
	}}
	p.watches, p.cut = context.WithCancel(c.Context)
	server := httptest.NewUnstartedServer(p)
	server.EnableHTTP2, server.Config.ErrorLog = true, silent
	server.StartTLS()
	c.T.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	config := c.ServiceAccount()
	config.Host, config.CAData = server.URL, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	p.flag = "--kubeconfig=" + c.Kubeconfig(config)
	return p
}

// Flag points a controller at the proxy.
func (p *Proxy) Flag() string { return p.flag }

// Intercept has a function choose each request's fault, one request at a time.
func (p *Proxy) Intercept(intercept func(*http.Request) Fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.intercept = intercept
}

// CutWatches ends the watches that are open.
func (p *Proxy) CutWatches() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cut()
	p.watches, p.cut = context.WithCancel(context.Background())
}

// ExpireWatches also keeps them from resuming, so that clients must list again.
func (p *Proxy) ExpireWatches() {
	p.mu.Lock()
	p.expired = time.Now()
	p.mu.Unlock()
	p.CutWatches()
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	watch := query.Get("watch") == "true"
	p.mu.Lock()
	fault, watches, expired := NoFault, p.watches, time.Since(p.expired) < 3*time.Second
	if p.intercept != nil {
		fault = p.intercept(r)
	}
	p.mu.Unlock()
	if (fault == LoseReply || fault == FailLate) && !watch {
		p.forward.ServeHTTP(httptest.NewRecorder(), r)
	}
	switch {
	case fault == LoseReply:
		panic(http.ErrAbortHandler)
	case fault == Delay:
		time.Sleep(DelayedBy)
		p.forward.ServeHTTP(w, r)
	case fault == FailSlowly:
		time.Sleep(DelayedBy)
		refuse(w, http.StatusInternalServerError, "InternalError")
	case fault == Throttle:
		w.Header().Set("Retry-After", "1")
		refuse(w, http.StatusTooManyRequests, "TooManyRequests")
	case fault != NoFault:
		refuse(w, http.StatusInternalServerError, "InternalError")
	case watch && expired && query.Get("sendInitialEvents") != "true":
		refuse(w, http.StatusGone, "Expired")
	case watch:
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		defer context.AfterFunc(watches, cancel)()
		p.forward.ServeHTTP(w, r.WithContext(ctx))
	default:
		p.forward.ServeHTTP(w, r)
	}
}

func refuse(w http.ResponseWriter, code int, reason string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	// The client may have left.
	_, _ = fmt.Fprintf(w, `{"kind":"Status","apiVersion":"v1","status":"Failure","message":"injected","reason":%q,"code":%d}`, reason, code)
}

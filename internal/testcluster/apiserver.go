package testcluster

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/felixge/httpsnoop"
	"github.com/go-logr/logr"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/cmd/kube-apiserver/app/options"
	"k8s.io/kubernetes/pkg/controlplane"
	"k8s.io/kubernetes/test/integration/framework"

	_ "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster/quietetcd" // before the apiserver's etcd client
)

// StartEtcd runs the etcd that all of a process's clusters share, and points
// Kubernetes' test framework at it. It also silences the control plane's log.
func StartEtcd(t testing.TB) {
	t.Helper()
	klog.SetOutput(io.Discard)
	klog.SetLogger(logr.Discard())
	config, anyPort := embed.NewConfig(), []url.URL{{Scheme: "http", Host: "127.0.0.1:0"}}
	config.Dir, config.UnsafeNoFsync, config.QuotaBackendBytes = t.TempDir(), true, 8<<30
	config.ListenClientUrls, config.AdvertiseClientUrls, config.ListenPeerUrls, config.AdvertisePeerUrls = anyPort, anyPort, anyPort, anyPort
	config.InitialCluster = config.InitialClusterFromName(config.Name)
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	etcd, err := embed.StartEtcd(config)
	if err != nil {
		t.Fatalf("starting etcd: %v", err)
	}
	t.Cleanup(etcd.Close)
	<-etcd.Server.ReadyNotify()
	if err := os.Setenv("KUBE_INTEGRATION_ETCD_URL", "http://"+etcd.Clients[0].Addr().String()); err != nil {
		t.Fatal(err)
	}
}

// starting lets one apiserver start at a time, since that sets globals.
var starting sync.Mutex

type apiserver struct {
	t             testing.TB
	prefix, certs string
	address       string
	admin         *rest.Config
	stop          func()

	mu     sync.Mutex
	writes map[string][]string // by user agent
	// firstRefusal and lastRefusal are of the creations of pods.
	firstRefusal, lastRefusal time.Time
	delays                    map[podRequest]time.Duration
}

// podRequest is a kind of request about pods.
type podRequest struct{ agent, method string }

func startAPIServer(t testing.TB) *apiserver {
	a := &apiserver{
		t: t, prefix: "/" + rand.String(10), certs: t.TempDir(), address: "127.0.0.1:0",
		writes: map[string][]string{}, delays: map[podRequest]time.Duration{},
	}
	a.start()
	t.Cleanup(func() { a.stop() })
	return a
}

// adminToken opens only a throwaway apiserver on loopback, for as long as it runs.
var adminToken = rand.String(32)

func (a *apiserver) start() {
	starting.Lock()
	defer starting.Unlock()
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", a.address)
	if err != nil {
		a.t.Fatal(err)
	}
	a.address = listener.Addr().String()
	tokens := a.certs + "/tokens.csv"
	if err := os.WriteFile(tokens, []byte(adminToken+",admin,admin,system:masters\n"), 0o600); err != nil {
		a.t.Fatal(err)
	}
	_, _, a.stop = framework.StartTestServer(context.Background(), patientStart{a.t}, framework.TestServerSetup{
		DisableInvariantChecks: true,
		ModifyServerRunOptions: func(o *options.ServerRunOptions) {
			// The same address, data and credentials let it be restarted under its clients.
			_ = o.SecureServing.Listener.Close() // never used
			o.SecureServing.Listener, o.Etcd.StorageConfig.Prefix = listener, a.prefix
			a.keepCertificate(o.SecureServing.ServerCert.CertDirectory)
			o.Authentication.TokenFile.TokenFile = tokens
			o.AllowPrivileged, o.EndpointReconcilerType = true, "none"
			o.GenericServerRunOptions.ShutdownWatchTerminationGracePeriod = time.Second
			o.Admission.GenericAdmission.EnablePlugins = append(o.Admission.GenericAdmission.EnablePlugins, "OwnerReferencesPermissionEnforcement")
		},
		ModifyServerConfig: func(config *controlplane.Config) {
			chain := config.ControlPlane.Generic.BuildHandlerChainFunc
			config.ControlPlane.Generic.BuildHandlerChainFunc = func(api http.Handler, c *genericapiserver.Config) http.Handler {
				return chain(a.recording(a.delaying(api)), c)
			}
		},
	})
	Within(a.t, Patience, a.started)
}

// patientStart ignores that the framework's ten seconds for an apiserver are over, as
// a busy machine can need more. The apiserver goes on starting, and we wait for it ourselves.
type patientStart struct{ testing.TB }

func (p patientStart) Fatal(args ...any) {
	if err, isError := args[0].(error); !isError || !errors.Is(err, context.DeadlineExceeded) {
		p.TB.Fatal(args...)
	}
}

func (a *apiserver) started() error {
	client, err := kubernetes.NewForConfig(a.admin)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	return errors.Join(
		client.Discovery().RESTClient().Get().AbsPath("/healthz").Do(ctx).Error(),
		Err(client.CoreV1().Namespaces().Get(ctx, metav1.NamespaceDefault, metav1.GetOptions{})),
		Err(client.CoreV1().Namespaces().Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})),
	)
}

// keepCertificate gives the apiserver the same serving certificate at each start.
func (a *apiserver) keepCertificate(dir string) {
	certificate, key := servingCertificate()
	for name, content := range map[string][]byte{"apiserver.crt": certificate, "apiserver.key": key} {
		if err := os.WriteFile(dir+"/"+name, content, 0o600); err != nil {
			a.t.Fatal(err)
		}
	}
	a.admin = &rest.Config{
		Host: "https://" + a.address, BearerToken: adminToken, QPS: -1,
		TLSClientConfig: rest.TLSClientConfig{CAData: certificate}, WarningHandler: rest.NoWarnings{},
	}
}

var servingCertificate = sync.OnceValues(func() (certificate, key []byte) {
	certificate, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1", nil, nil)
	if err != nil {
		panic(err)
	}
	return certificate, key
})

// Admin returns an administrator's configuration.
func (a *apiserver) Admin() *rest.Config { return rest.CopyConfig(a.admin) }

// RestartAPIServer stops the apiserver, and starts another over the same data.
func (a *apiserver) RestartAPIServer() {
	a.stop()
	a.start()
}

// DelayPodRequests holds up each request about pods that has a user agent and an HTTP method.
// A new delay also applies to the requests that are being held up.
func (a *apiserver) DelayPodRequests(agent, method string, delay time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.delays[podRequest{agent, method}] = delay
}

func (a *apiserver) delaying(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for arrived := time.Now(); time.Since(arrived) < a.delayOf(r); {
			select {
			case <-r.Context().Done():
				return
			case <-time.After(10 * time.Millisecond):
			}
		}
		next.ServeHTTP(w, r)
	})
}

func (a *apiserver) delayOf(r *http.Request) time.Duration {
	if !strings.Contains(r.URL.Path, "/pods") {
		return 0
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.delays[podRequest{r.UserAgent(), r.Method}]
}

func (a *apiserver) recording(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet && !strings.Contains(r.URL.Path, "/leases") {
			a.mu.Lock()
			a.writes[r.UserAgent()] = append(a.writes[r.UserAgent()], r.Method+" "+r.URL.RequestURI())
			a.mu.Unlock()
		}
		if r.Method != http.MethodPost || !strings.HasSuffix(r.URL.Path, "/pods") {
			next.ServeHTTP(w, r)
			return
		}
		if code := httpsnoop.CaptureMetrics(next, w, r).Code; code == http.StatusBadRequest || code == http.StatusForbidden || code == http.StatusUnprocessableEntity {
			a.mu.Lock()
			a.firstRefusal, a.lastRefusal = cmp.Or(a.firstRefusal, time.Now()), time.Now()
			a.mu.Unlock()
		}
	})
}

// refusedFor is the time from the first pod that admission refused to the last.
func (a *apiserver) refusedFor() time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.lastRefusal.Sub(a.firstRefusal)
}

// Writes lists the write requests with a user agent, dry runs included and Leases left out.
func (a *apiserver) Writes(agent string) []string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clip(a.writes[agent])
}

// Package testcluster runs a real control plane on loopback, with simulated
// kubelets and the controller's own binary, for tests, the demo and benchmarks.
// None of it is linked into that binary.
package testcluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// Namespace is the one that deploy/install.yaml is written for.
const Namespace = "datadog"

// Options say which control plane to run.
type Options struct {
	// Builtin runs the built-in DaemonSet controller and the garbage collector.
	Builtin bool
}

// Cluster is a running control plane. Its methods fail T on any error.
type Cluster struct {
	Options
	T        testing.TB
	Context  context.Context
	Client   kubernetes.Interface // an administrator's
	Kubelets *Kubelets
	Promises *Promises
	// StockRates holds the scheduler and the built-in controller to their default rate limits.
	StockRates atomic.Bool
	*apiserver

	dir       string
	hasQuota  bool
	informers informers.SharedInformerFactory
	running   sync.WaitGroup
}

// Start runs a control plane, with the controller's permissions installed,
// until the test ends. [StartEtcd] must have been called.
func Start(t testing.TB, options Options) *Cluster {
	t.Helper()
	c := &Cluster{Options: options, T: t, dir: t.TempDir(), apiserver: startAPIServer(t)}
	ctx, cancel := context.WithCancel(context.Background())
	c.Context, c.Client = ctx, c.ClientAs("test")
	c.informers = informers.NewSharedInformerFactoryWithOptions(c.Client, 0, informers.WithTransform(dropManagedFields))
	t.Cleanup(func() {
		cancel()
		c.running.Wait()
		c.informers.Shutdown()
	})

	c.AddNamespace(Namespace)
	c.Install("install.yaml")
	if !options.Builtin {
		c.Install("no-builtin.yaml")
	}
	c.Kubelets, c.Promises = newKubelets(c), newPromises(c)
	c.startControlPlane()
	t.Cleanup(c.Promises.Check)
	return c
}

func dropManagedFields(object any) (any, error) {
	if meta, ok := object.(metav1.Object); ok {
		meta.SetManagedFields(nil)
	}
	return object, nil
}

func (c *Cluster) configAs(agent string) *rest.Config {
	config := c.Admin()
	config.UserAgent, config.ContentType = agent, runtime.ContentTypeProtobuf
	return config
}

// ClientAs returns an administrator's client with a user agent of its own, and no rate limit.
func (c *Cluster) ClientAs(agent string) kubernetes.Interface {
	return kubernetes.NewForConfigOrDie(c.configAs(agent))
}

// OnPod calls a function for each pod that is added or changed.
func (c *Cluster) OnPod(changed func(*corev1.Pod)) {
	onChange(c, c.informers.Core().V1().Pods().Informer(), func(_, pod *corev1.Pod) {
		if pod != nil {
			changed(pod)
		}
	})
}

// OnNode calls a function for each node that is added or changed.
func (c *Cluster) OnNode(changed func(*corev1.Node)) {
	onChange(c, c.informers.Core().V1().Nodes().Informer(), func(_, node *corev1.Node) {
		if node != nil {
			changed(node)
		}
	})
}

// Must fails the test on an error.
func (c *Cluster) Must(err error) {
	c.T.Helper()
	if err != nil {
		c.T.Fatal(err)
	}
}

// Err is the error of a call whose result is of no interest.
func Err[T any](_ T, err error) error { return err }

// Patience is how long a condition may take. It is generous because no test
// measures time by it.
const Patience = 90 * time.Second

// Eventually waits until check returns nil.
func (c *Cluster) Eventually(check func() error) {
	c.T.Helper()
	Within(c.T, Patience, check)
}

// Within waits until check returns nil, for at most the given time.
func Within(t testing.TB, patience time.Duration, check func() error) {
	t.Helper()
	for deadline, pause := time.Now().Add(patience), 20*time.Millisecond; ; pause = min(pause*3/2, 250*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("after %s: %v", patience, err)
		}
		time.Sleep(pause)
	}
}

// Consistently fails unless check returns nil for a while, which is the only
// way to see that something does not happen.
func (c *Cluster) Consistently(period time.Duration, check func() error) {
	c.T.Helper()
	for deadline := time.Now().Add(period); time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
		c.Must(check())
	}
}

// Want is nil if something holds, and otherwise says what was found.
func Want(holds bool, format string, args ...any) error {
	if holds {
		return nil
	}
	return fmt.Errorf(format, args...)
}

// CatchUp waits until the cluster's own watches of pods, nodes and DaemonSets show what happens now.
func (c *Cluster) CatchUp() {
	c.T.Helper()
	name := "marker-" + rand.String(5)
	marker := DaemonSet(name, name, func(ds *appsv1.DaemonSet) { ds.Spec.Template.Spec.NodeSelector = map[string]string{"no": "node"} })
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: marker.Spec.Template.Spec}
	c.Eventually(func() error {
		return Err(c.Client.AppsV1().DaemonSets(Namespace).Create(c.Context, marker, metav1.CreateOptions{}))
	})
	c.Must(Err(c.Client.CoreV1().Pods(Namespace).Create(c.Context, pod, metav1.CreateOptions{})))
	node := c.CachedNodes()[0].Name
	c.ChangeNode(node, Labelled("marker", name))
	c.Eventually(func() error {
		seen, err := c.informers.Core().V1().Nodes().Lister().Get(node)
		return errors.Join(err, Want(err == nil && seen.Labels["marker"] == name, "the nodes are behind"),
			Err(c.informers.Apps().V1().DaemonSets().Lister().DaemonSets(Namespace).Get(name)), Err(c.Kubelets.pods.Pods(Namespace).Get(name)))
	})
}

// AddNamespace creates a namespace with its default ServiceAccount.
func (c *Cluster) AddNamespace(name string) {
	c.T.Helper()
	core := c.Client.CoreV1()
	if err := Err(core.Namespaces().Create(c.Context, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})); !apierrors.IsAlreadyExists(err) {
		c.Must(err)
	}
	c.Must(Err(core.ServiceAccounts(name).Create(c.Context, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}}, metav1.CreateOptions{})))
}

// Kubeconfig writes a file for a client's configuration, and returns its path.
func (c *Cluster) Kubeconfig(config *rest.Config) string {
	c.T.Helper()
	file, err := os.CreateTemp(c.dir, "kubeconfig-")
	c.Must(err)
	c.Must(errors.Join(file.Close(), clientcmd.WriteToFile(clientcmdapi.Config{
		CurrentContext: "test",
		Clusters:       map[string]*clientcmdapi.Cluster{"test": {Server: config.Host, CertificateAuthorityData: config.CAData}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"test": {Token: config.BearerToken}},
		Contexts:       map[string]*clientcmdapi.Context{"test": {Cluster: "test", AuthInfo: "test", Namespace: Namespace}},
	}, file.Name())))
	return file.Name()
}

// Root returns a path in the repository, found from the working directory.
func Root(t testing.TB, parts ...string) string {
	t.Helper()
	dir, err := os.Getwd()
	for ; err == nil && dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "deploy", "chart")); err == nil {
			return filepath.Join(append([]string{dir}, parts...)...)
		}
	}
	t.Fatal("run this from inside the repository")
	return ""
}

package testcluster

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// Gate is the default gate's taint.
var Gate = config.DefaultGate().Taint

// NodeOption changes a node.
type NodeOption func(*corev1.Node)

// Tainted adds a taint.
func Tainted(taint corev1.Taint) NodeOption {
	return func(node *corev1.Node) { node.Spec.Taints = append(node.Spec.Taints, taint) }
}

// Untainted removes the taints with a key.
func Untainted(key string) NodeOption {
	return func(node *corev1.Node) {
		node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == key })
	}
}

// Labelled sets a label.
func Labelled(key, value string) NodeOption {
	return func(node *corev1.Node) { node.Labels[key] = value }
}

// Healthy gives a node the status of a running kubelet.
func Healthy(node *corev1.Node) {
	room := corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("8"), corev1.ResourceMemory: resource.MustParse("32Gi"), corev1.ResourcePods: resource.MustParse("110")}
	node.Status.NodeInfo.BootID = "first-boot"
	node.Status.Capacity, node.Status.Allocatable = room, room
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now()}}
}

// Gated adds the default gate.
var Gated = Tainted(Gate)

// Names returns PREFIX-1 to PREFIX-n.
func Names(prefix string, n int) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = fmt.Sprintf("%s-%d", prefix, i+1)
	}
	return names
}

var notReady = corev1.Taint{Key: corev1.TaintNodeNotReady, Effect: corev1.TaintEffectNoSchedule}

// Booting gives a node the status and the taint of one that has no network yet.
func Booting(node *corev1.Node) {
	node.Status.Conditions[0].Status = corev1.ConditionFalse
	Tainted(notReady)(node)
}

// Register adds a Ready node. Unless that is [Booting], it then does as the node
// lifecycle controller would, and clears the not-ready taint that the apiserver gives every new node.
func (c *Cluster) Register(name string, options ...NodeOption) error {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelHostname: name, corev1.LabelOSStable: "linux"}}}
	Healthy(node)
	for _, option := range options {
		option(node)
	}
	nodes, booting := c.Kubelets.client.CoreV1().Nodes(), slices.Contains(node.Spec.Taints, notReady)
	node, err := nodes.Create(c.Context, node, metav1.CreateOptions{})
	if booting {
		return err
	}
	if err == nil {
		Untainted(corev1.TaintNodeNotReady)(node)
		err = Err(nodes.Update(c.Context, node, metav1.UpdateOptions{}))
	}
	if !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err) {
		return err
	}
	return c.changeNode(name, Untainted(corev1.TaintNodeNotReady))
}

// AddNode registers a node.
func (c *Cluster) AddNode(name string, options ...NodeOption) {
	c.T.Helper()
	c.Must(c.Register(name, options...))
}

// AddNodes registers the nodes PREFIX-1 to PREFIX-n, and returns their names.
func (c *Cluster) AddNodes(prefix string, n int, options ...NodeOption) []string {
	c.T.Helper()
	names := Names(prefix, n)
	for _, name := range names {
		c.AddNode(name, options...)
	}
	return names
}

// Node reads a node afresh.
func (c *Cluster) Node(name string) *corev1.Node {
	c.T.Helper()
	node, err := c.Client.CoreV1().Nodes().Get(c.Context, name, metav1.GetOptions{})
	c.Must(err)
	return node
}

var conflicts = wait.Backoff{Steps: 50, Duration: retry.DefaultRetry.Duration, Jitter: 1}

func (c *Cluster) changeNode(name string, options ...NodeOption) error {
	return retry.RetryOnConflict(conflicts, func() error {
		node, err := c.Client.CoreV1().Nodes().Get(c.Context, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		for _, option := range options {
			option(node)
		}
		return Err(c.Client.CoreV1().Nodes().Update(c.Context, node, metav1.UpdateOptions{}))
	})
}

// ChangeNode changes a node's metadata or spec.
func (c *Cluster) ChangeNode(name string, options ...NodeOption) {
	c.T.Helper()
	c.Must(c.changeNode(name, options...))
}

// ChangeNodeStatus changes a node's status.
func (c *Cluster) ChangeNodeStatus(name string, change NodeOption) {
	c.T.Helper()
	c.Must(retry.RetryOnConflict(conflicts, func() error {
		node := c.Node(name)
		change(node)
		return Err(c.Client.CoreV1().Nodes().UpdateStatus(c.Context, node, metav1.UpdateOptions{}))
	}))
}

// FinishBoot makes a node Ready that was [Booting].
func (c *Cluster) FinishBoot(name string) {
	c.T.Helper()
	c.setNodeReady(name, corev1.ConditionTrue, metav1.Now())
	c.ChangeNode(name, Untainted(corev1.TaintNodeNotReady))
}

// Reboot gives a node a new boot ID. Its pods keep the status that they had.
func (c *Cluster) Reboot(name string) {
	c.T.Helper()
	c.ChangeNodeStatus(name, func(node *corev1.Node) { node.Status.NodeInfo.BootID = rand.String(10) })
}

// KillNode silences a node's kubelet, and marks the node and its pods as the
// node lifecycle controller would have at the given time.
func (c *Cluster) KillNode(name string, since metav1.Time) {
	c.T.Helper()
	c.Promises.Excuse(name)
	c.setNodeReady(name, corev1.ConditionUnknown, since)
	c.ChangeNode(name,
		Tainted(corev1.Taint{Key: corev1.TaintNodeUnreachable, Effect: corev1.TaintEffectNoSchedule}),
		Tainted(corev1.Taint{Key: corev1.TaintNodeUnreachable, Effect: corev1.TaintEffectNoExecute}))
	c.Eventually(func() error {
		pods, err := c.Client.CoreV1().Pods("").List(c.Context, metav1.ListOptions{FieldSelector: "spec.nodeName=" + name})
		for i := 0; err == nil && i < len(pods.Items); i++ {
			err = c.Kubelets.report(&pods.Items[i], NotReady, 0)
		}
		return err
	})
}

// ReviveNode undoes KillNode.
func (c *Cluster) ReviveNode(name string) {
	c.T.Helper()
	c.setNodeReady(name, corev1.ConditionTrue, metav1.Now())
	c.ChangeNode(name, Untainted(corev1.TaintNodeUnreachable))
	c.Kubelets.Resync()
}

func (c *Cluster) setNodeReady(name string, status corev1.ConditionStatus, since metav1.Time) {
	c.Kubelets.mu.Lock()
	c.Kubelets.down[name] = status != corev1.ConditionTrue
	c.Kubelets.mu.Unlock()
	c.ChangeNodeStatus(name, func(node *corev1.Node) {
		node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: status, LastTransitionTime: since}}
	})
}

// CachedNodes lists the nodes with no request.
func (c *Cluster) CachedNodes() []*corev1.Node {
	nodes, _ := c.informers.Core().V1().Nodes().Lister().List(labels.Everything()) // a cache cannot fail
	return nodes
}

// CachedPods lists a DaemonSet's pods with no request.
func (c *Cluster) CachedPods(app string) []*corev1.Pod {
	pods, _ := c.Kubelets.pods.List(labels.SelectorFromSet(labels.Set{appLabel: app})) // a cache cannot fail
	return pods
}

// Serving counts the pods of a DaemonSet that serve with an image, and all its pods, with no request.
func (c *Cluster) Serving(app, image string) (serving, all int) {
	pods := c.CachedPods(app)
	for _, pod := range pods {
		serving += one(Serves(pod) && Image(pod) == image)
	}
	return serving, len(pods)
}

// CountGated counts the gated nodes, and all nodes, with no request.
func (c *Cluster) CountGated() (gated, all int) {
	nodes := c.CachedNodes()
	for _, node := range nodes {
		gated += one(IsGated(node))
	}
	return gated, len(nodes)
}

// IsGated reports whether a node has the default gate.
func IsGated(node *corev1.Node) bool { return config.DefaultGate().Closes(node) }

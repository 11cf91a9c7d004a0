package simulation

// Another team's DaemonSet, in a namespace of its own. It selects the nodes of pool b, and
// tolerates every taint. The controller has no client with which to write there.

import (
	"context"
	"fmt"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	typedapps "k8s.io/client-go/kubernetes/typed/apps/v1"
	typedcore "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

var pluginKey = config.Key{Namespace: "other", Name: "plugin"}

type (
	foreignPodClient struct {
		typedcore.PodInterface
		w *world
	}
	foreignDaemonSetClient struct {
		typedapps.DaemonSetInterface
		w *world
	}
)

func (c foreignPodClient) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return c.w.api.foreignPods.watch()
}

func (c foreignDaemonSetClient) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return c.w.api.foreignSets.watch()
}

// plugin is that DaemonSet's pod on one node.
type plugin struct {
	*corev1.Pod
	// readyAt is when it can be Ready, unless it is broken.
	readyAt time.Time
	broken  bool
	history readiness
}

func (w *world) installPlugin() {
	labels := map[string]string{"app": pluginKey.Name}
	w.note("other team: installs its DaemonSet")
	w.api.foreignSets.put(&appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Namespace: pluginKey.Namespace, Name: pluginKey.Name},
		Spec: appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: labels}, Template: corev1.PodTemplateSpec{Spec: corev1.PodSpec{
			NodeSelector: map[string]string{"pool": "b"}, Tolerations: []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
		}}},
	})
	w.tendAll()
}

// tendPlugin plays the built-in controller and the kubelet for the node's pod.
func (w *world) tendPlugin(n *node) {
	ds, p := w.api.foreignSets.objects[pluginKey.Name], &n.plugin
	if ds == nil || n.Labels["pool"] != "b" || w.node(n.Name) != n || w.lasts(n.reportsAt) {
		return
	}
	if p.Pod == nil {
		p.readyAt = time.Now().Add(n.start + time.Second)
		p.Pod = &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: ds.Namespace, Name: fmt.Sprint("plugin-", n.Name, "-", w.api.version), OwnerReferences: ownedBy(ds)},
			Spec:       corev1.PodSpec{NodeName: n.Name},
		}
	}
	if w.lasts(p.readyAt) {
		w.at(p.readyAt, func() { w.tendPlugin(n) })
	}
	ready := !n.dead && !p.broken && !w.lasts(p.readyAt)
	if p.UID != "" && ready == p.history.ready && p.Status.Message == n.bootID {
		return
	}
	w.note("kubelet: the plugin on %s is Ready: %t", n.Name, ready)
	next, now := *p.Pod, stamp(time.Now().Add(n.skew))
	status := map[bool]corev1.ConditionStatus{true: corev1.ConditionTrue, false: corev1.ConditionFalse}[ready]
	next.Status = corev1.PodStatus{Message: n.bootID, StartTime: &now, Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: status, LastTransitionTime: now}}}
	next.ManagedFields = reportedNow()
	p.Pod = w.api.foreignPods.put(&next)
	p.history.set(ready)
}

// replacePlugin is the other team's rollout.
func (w *world) replacePlugin(n *node) {
	if p := &n.plugin; p.Pod != nil {
		w.note("other team: replaces its pod on %s", n.Name)
		w.api.foreignPods.remove(new(*p.Pod))
		p.Pod = nil
		p.history.set(false)
		w.after(time.Second, func() { w.tendPlugin(n) })
	}
}

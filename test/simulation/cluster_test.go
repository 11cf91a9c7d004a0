// Package simulation drives the real planner and the real gate against a model
// of a cluster, by scripts and by seeded chance.
package simulation

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// world is the truth, and everyone who acts on it.
type world struct {
	now     time.Time
	version int
	builtin bool

	nodes []*node
	pods  []*pod
	sets  []*daemonSet
	gate  config.Gate

	nodeLog log[*view.Node]
	podLog  log[*view.Pod]

	controller controller
	// ourWrites counts what the controller has sent, whether or not it arrived.
	ourWrites int
	broken    string // the first promise that was
	trace     []line
}

type line struct {
	at     time.Time
	actor  string
	format string
	args   []any
}

var epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

func newWorld(builtin bool) *world {
	w := &world{now: epoch, builtin: builtin, gate: config.DefaultGate()}
	w.commitNodes()
	w.commitPods()
	return w
}

func (w *world) note(actor, format string, args ...any) {
	if w.broken == "" {
		w.trace = append(w.trace, line{w.now, actor, format, args})
	}
}

func (l line) String() string {
	return fmt.Sprintf("%8s  %s: %s", l.at.Sub(epoch), l.actor, fmt.Sprintf(l.format, l.args...))
}

// stamp is the time as the API stores it.
func (w *world) stamp() time.Time { return w.now.Truncate(time.Second) }

func (w *world) nextVersion() string {
	w.version++
	return strconv.Itoa(w.version)
}

// log is each state that one kind of object has been in, of which a cache shows one.
type log[T any] struct {
	states []state[T]
	shown  int
}

type state[T any] struct {
	at      time.Time
	version string
	objects []T
}

func (l *log[T]) cached() state[T] { return l.states[l.shown] }
func (l *log[T]) behind() int      { return len(l.states) - 1 - l.shown }

// maxLag bounds how far a cache is behind.
const maxLag = 3 * time.Second

func (l *log[T]) catchUpTo(t time.Time) {
	for l.behind() > 0 && !l.states[l.shown+1].at.After(t) {
		l.shown++
	}
}

type node struct {
	*view.Node
	// full nodes have room for one pod of each DaemonSet.
	full bool
	// registered is set once the CSI driver is in the node's CSINode.
	registered bool
	gatedAt    time.Time
}

type pod struct {
	*view.Pod
	set     *daemonSet
	release *release
	ours    bool
	born    time.Time
}

func (w *world) commitNodes() {
	views := make([]*view.Node, len(w.nodes))
	for i, n := range w.nodes {
		views[i] = n.Node
	}
	w.nodeLog.states = append(w.nodeLog.states, state[*view.Node]{w.now, w.nextVersion(), views})
}

func (w *world) commitPods() {
	views := make([]*view.Pod, len(w.pods))
	for i, p := range w.pods {
		views[i] = p.Pod
	}
	w.podLog.states = append(w.podLog.states, state[*view.Pod]{w.now, w.nextVersion(), views})
}

func find[T any](all []*T, matches func(*T) bool) *T {
	if i := slices.IndexFunc(all, matches); i >= 0 {
		return all[i]
	}
	return nil
}

func (w *world) node(name string) *node {
	return find(w.nodes, func(n *node) bool { return n.Name == name })
}
func (w *world) pod(uid types.UID) *pod {
	return find(w.pods, func(p *pod) bool { return p.UID == uid })
}

func (w *world) podsOn(set *daemonSet, node string) []*pod {
	var found []*pod
	for _, p := range w.pods {
		if p.set == set && p.Node == node {
			found = append(found, p)
		}
	}
	return found
}

var dedicated = corev1.Taint{Key: "dedicated", Effect: corev1.TaintEffectNoSchedule}

func (w *world) join(name, pool string, taints ...corev1.Taint) *node {
	version := w.nextVersion()
	n := &node{gatedAt: w.now, Node: &view.Node{Changed: w.stamp(), Node: corev1.Node{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, UID: types.UID(name + "@" + version), ResourceVersion: version,
			CreationTimestamp: metav1.NewTime(w.stamp()), Labels: map[string]string{"pool": pool},
		},
		Spec: corev1.NodeSpec{Taints: taints},
	}}}
	w.nodes = append(w.nodes, n)
	w.commitNodes()
	return n
}

func (w *world) leave(n *node) {
	for _, set := range w.sets {
		set.harmed.Delete(n.Name)
	}
	w.nodes = slices.DeleteFunc(w.nodes, func(other *node) bool { return other == n })
	w.commitNodes()
}

func (w *world) changeNode(n *node, change func(*view.Node)) {
	next := *n.Node
	change(&next)
	next.ResourceVersion, n.Node = w.nextVersion(), &next
	w.commitNodes()
}

func (n *node) has(key string) bool {
	return slices.ContainsFunc(n.Spec.Taints, func(t corev1.Taint) bool { return t.Key == key })
}

func (w *world) setTaint(n *node, taint corev1.Taint, present bool) {
	if n.has(taint.Key) == present {
		return
	}
	w.changeNode(n, func(v *view.Node) {
		v.Spec.Taints = slices.DeleteFunc(slices.Clone(v.Spec.Taints), func(t corev1.Taint) bool { return t.Key == taint.Key })
		if present {
			v.Spec.Taints = append(v.Spec.Taints, taint)
		}
		if present && w.gate.Is(taint) {
			v.TaintedLate, n.gatedAt = map[string]time.Time{taint.Key: w.now}, w.now
		}
	})
}

// setDead does what the node lifecycle controller does.
func (w *world) setDead(n *node, dead bool) {
	if n.Dead == dead {
		return
	}
	w.changeNode(n, func(v *view.Node) { v.Dead, v.Changed = dead, w.stamp() })
	w.setTaint(n, corev1.Taint{Key: corev1.TaintNodeUnreachable, Effect: corev1.TaintEffectNoSchedule}, dead)
	for _, p := range w.pods {
		if dead && p.Node == n.Name && p.Ready {
			w.changePod(p, func(v *view.Pod) { v.Ready, v.Changed = false, w.stamp() })
		}
	}
}

func (w *world) createPod(set *daemonSet, r *release, node string, build func(*view.Pod)) *pod {
	set.created++
	name := fmt.Sprintf("%s-%s.%d", node, r.ID, set.created)
	p := &pod{set: set, release: r, born: w.now, Pod: &view.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, UID: types.UID(set.name + "/" + name), ResourceVersion: w.nextVersion(),
			CreationTimestamp: metav1.NewTime(w.stamp()), Labels: map[string]string{"app": set.name},
		},
		Node: node, Controller: set.asController(), Tolerations: r.Template.Spec.Tolerations, Phase: corev1.PodPending, Changed: w.stamp(),
	}}
	build(p.Pod)
	w.pods = append(w.pods, p)
	w.commitPods()
	return p
}

func (w *world) changePod(p *pod, change func(*view.Pod)) {
	next := *p.Pod
	change(&next)
	next.ResourceVersion, p.Pod = w.nextVersion(), &next
	w.commitPods()
}

func (w *world) deletePod(p *pod) {
	switch {
	case !p.Bound || p.Terminal():
		w.removePod(p)
	case !p.Terminating():
		w.changePod(p, func(v *view.Pod) { v.DeletionTimestamp = &metav1.Time{Time: w.now} })
	}
}

func (w *world) removePod(p *pod) {
	w.pods = slices.DeleteFunc(w.pods, func(other *pod) bool { return other == p })
	w.commitPods()
}

// advance moves the clock, and with it whatever cannot be later than that.
func (w *world) advance(d time.Duration) {
	w.review()
	for _, set := range w.sets {
		if len(set.queued) > 0 && w.now.Add(d).Sub(set.queuedAt) > builtinDelay {
			for w.landBuiltinCreate(set) {
			}
		}
	}
	for w.controller.hasJobOlderThan(w.now.Add(d - maxLag)) {
		w.write(0, succeed)
	}
	w.now = w.now.Add(d)
	w.nodeLog.catchUpTo(w.now.Add(-maxLag))
	w.podLog.catchUpTo(w.now.Add(-maxLag))
}

package simulation

// The built-in controller, for an OnDelete DaemonSet. Like the real one, it reads
// pods from a cache that lags, syncs one sync at a time, waits within a sync for
// its writes, and does not sync again until its cache shows them.

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	extensions "k8s.io/api/extensions/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	upstream "k8s.io/kubernetes/pkg/controller"
	daemonutil "k8s.io/kubernetes/pkg/controller/daemon/util"
)

// builtinDelay is how long a write can sit in the built-in controller's rate limiter.
const builtinDelay = 8 * time.Second

type builtinState struct {
	podEvents stream
	cache     map[string][]*corev1.Pod // by node
	dirty     sets.Set[string]
	// busy counts the writes that it has yet to see, and a sync that is about to start.
	busy int
	// hash is that of the template of this generation.
	hash       string
	generation int64
	// failures and retryAt are its back-offs, by node.
	failures map[string]int
	retryAt  map[string]time.Time
}

func newBuiltinState() builtinState {
	return builtinState{cache: map[string][]*corev1.Pod{}, dirty: sets.New[string](), failures: map[string]int{}, retryAt: map[string]time.Time{}}
}

func (w *world) builtinSeesPod(p *pod, gone bool) {
	if !w.builtin {
		return
	}
	b, seen := &p.set.builtin, p.Pod
	b.podEvents.send(w, func() {
		pods := slices.DeleteFunc(b.cache[p.node], func(cached *corev1.Pod) bool { return cached.UID == seen.UID })
		b.cache[p.node] = pods
		if !gone {
			b.cache[p.node] = append(pods, seen)
		}
		b.dirty.Insert(p.node)
		w.builtinSees(p.set)
	})
}

func (w *world) builtinSees(set *daemonSet, nodes ...*node) {
	if !w.builtin || w.stored(set) == nil {
		return
	}
	b := &set.builtin
	for _, n := range nodes {
		b.dirty.Insert(n.Name)
	}
	if b.busy == 0 && (len(b.dirty) > 0 || b.generation != w.stored(set).Generation) {
		b.busy++
		w.after(w.delay(), func() { w.syncBuiltin(set) })
	}
}

func (w *world) syncBuiltin(set *daemonSet) {
	b, ds := &set.builtin, w.stored(set)
	if b.generation != ds.Generation {
		w.recordRevision(set, ds)
	}
	dirty := sets.List(b.dirty)
	b.dirty.Clear()
	for _, name := range dirty {
		if n := w.node(name); n != nil {
			w.syncBuiltinNode(set, ds, n)
		}
	}
	b.busy--
}

func (w *world) recordRevision(set *daemonSet, ds *appsv1.DaemonSet) {
	b := &set.builtin
	b.hash, b.generation = upstream.ComputeHash(&ds.Spec.Template, nil), ds.Generation
	if name := ds.Name + "-" + b.hash; w.api.revisions.objects[name] == nil {
		data, err := json.Marshal(appsv1.DaemonSet{Spec: appsv1.DaemonSetSpec{Template: ds.Spec.Template}})
		if err != nil {
			panic(err)
		}
		w.api.revisions.put(&appsv1.ControllerRevision{Revision: ds.Generation, Data: runtime.RawExtension{Raw: data}, ObjectMeta: metav1.ObjectMeta{
			Name: name, Namespace: namespace, Annotations: ds.Annotations, OwnerReferences: ownedBy(ds),
			Labels: merge(ds.Spec.Template.Labels, map[string]string{appsv1.ControllerRevisionHashLabelKey: b.hash}),
		}})
	}
	observed := *ds
	observed.Status.ObservedGeneration = ds.Generation
	w.api.daemonSets.put(&observed)
}

func ownedBy(ds *appsv1.DaemonSet) []metav1.OwnerReference {
	return []metav1.OwnerReference{*metav1.NewControllerRef(ds, appsv1.SchemeGroupVersion.WithKind("DaemonSet"))}
}

func (w *world) syncBuiltinNode(set *daemonSet, ds *appsv1.DaemonSet, n *node) {
	b := &set.builtin
	var claimed, live []*corev1.Pod
	for _, cached := range b.cache[n.Name] {
		orphan, leaving := len(cached.OwnerReferences) == 0, cached.DeletionTimestamp != nil
		if p := w.pod(cached); orphan && !leaving && p != nil && len(p.OwnerReferences) == 0 {
			w.note("built-in: adopts %s", p.label)
			w.changePod(p, func(pod *corev1.Pod) { pod.OwnerReferences = ownedBy(ds) })
		}
		if (orphan && !leaving || metav1.IsControlledBy(cached, ds)) && (!leaving || !terminal(cached)) {
			claimed = append(claimed, cached)
		}
	}
	remove := func(cached *corev1.Pod) {
		w.requestAsBuiltin(set, func() {
			if p := w.pod(cached); p != nil && p.DeletionTimestamp == nil {
				w.note("built-in: deletes %s", p.label)
				w.deletePod(p)
			}
		})
	}
	start, stay := fits(&ds.Spec.Template.Spec, n)
	if start && len(claimed) == 0 {
		w.createAsBuiltin(set, ds, n)
	}
	for _, cached := range claimed {
		switch {
		case cached.DeletionTimestamp != nil:
		case !stay:
			remove(cached)
		case !terminal(cached):
			live = append(live, cached)
		case !w.lasts(b.retryAt[n.Name]):
			b.retryAt[n.Name] = w.backOff(set, n)
			remove(cached)
		}
	}
	// It keeps a bound pod before an unbound one, then the older, and then goes by their random names.
	slices.SortFunc(live, func(x, y *corev1.Pod) int {
		return cmp.Or(-cmp.Compare(x.Spec.NodeName, y.Spec.NodeName), x.CreationTimestamp.Compare(y.CreationTimestamp.Time), cmp.Compare(x.UID[7], y.UID[7]))
	})
	for _, cached := range live[min(1, len(live)):] {
		if p := w.pod(cached); p != nil {
			w.checkDuplicate(p)
		}
		remove(cached)
	}
}

// backOff has the node synced again later, and returns when.
func (w *world) backOff(set *daemonSet, n *node) time.Time {
	b := &set.builtin
	at := time.Now().Add(min(time.Second<<min(b.failures[n.Name], 10), 15*time.Minute))
	b.failures[n.Name]++
	w.at(at, func() { w.builtinSees(set, n) })
	return at
}

func (w *world) createAsBuiltin(set *daemonSet, ds *appsv1.DaemonSet, n *node) {
	b := &set.builtin
	object := &corev1.Pod{ObjectMeta: ds.Spec.Template.ObjectMeta, Spec: ds.Spec.Template.Spec}
	object.Namespace, object.GenerateName, object.OwnerReferences = namespace, ds.Name+"-", ownedBy(ds)
	object.Labels = merge(object.Labels, map[string]string{
		appsv1.ControllerRevisionHashLabelKey: b.hash, extensions.DaemonSetTemplateGenerationKey: strconv.Itoa(set.templateGeneration),
	})
	object.Spec.Affinity = daemonutil.ReplaceDaemonSetPodNodeNameNodeAffinity(nil, n.Name)
	w.requestAsBuiltin(set, func() {
		object.Name = fmt.Sprint(object.GenerateName, w.api.version)
		if w.admit(object) == nil {
			w.createPod(object, false)
		} else {
			w.backOff(set, n)
		}
	})
}

// requestAsBuiltin sends a write through its rate limiter. It does not sync again until its cache shows that write.
func (w *world) requestAsBuiltin(set *daemonSet, write func()) {
	b, delay := &set.builtin, w.delay()
	if w.jittery && w.oneIn(10) {
		delay = time.Duration(w.Int64N(int64(builtinDelay)))
	}
	if w.lasts(w.faults.slowBuiltin) {
		delay = 2 * time.Second
	}
	b.busy++
	w.after(delay, func() {
		write()
		b.podEvents.send(w, func() {
			b.busy--
			w.builtinSees(set)
		})
	})
}

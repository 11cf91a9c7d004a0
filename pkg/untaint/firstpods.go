package untaint

// This file keeps the Alone promise while a node opens.
//
// We give a gated node its first pods, and the built-in controller gives an open node those
// that it lacks. A node can open before one of our pods is Ready: it may not wait for that
// DaemonSet, or there may be a bypass or a timeout. If we create that pod just then, the
// built-in controller sees an open node without it, and creates a second one.
//
// So the two take turns. A node that is due to open gets no pod from us, and an opening
// waits until the built-in controller can have seen the pods that we have begun to create.

import (
	"slices"
	"sync"
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

const (
	// longestCreate is how long an opening waits for the answer to a create. By default a webhook may take 10 s.
	longestCreate = 15 * time.Second
	// watchLag is how long a new pod gets to reach the built-in controller's cache. Nothing shows when it has.
	watchLag = 2 * time.Second
	// stuckAfter is how long a node that fails to open goes without its pods. A webhook on nodes may need one of them.
	stuckAfter = 5 * time.Second
	// createsTurn is how long such a node's next patch waits for a create that was turned away to be tried again.
	createsTurn = 2 * time.Second
)

// firstPods decides, for each gated node, whether it is the turn of a create or of the opening.
type firstPods struct {
	*scope
	mu    sync.Mutex
	nodes map[string]*turn
}

type turn struct {
	// openFrom has, for each DaemonSet whose pod we create, the time from which that pod lets the node open.
	openFrom map[config.Key]time.Time
	// opening is the resource version of the node that our patch names. While the cache shows that version, the node may be open.
	opening string
	// stuck is set if the node is due to open, and the apiserver does not let it.
	stuck bool
	// turnedAway is set if a create has been turned away since the creates last had their turn.
	turnedAway bool
	// createsUntil is the end of that turn. Without one, a patch that is slow to fail would leave them no gap.
	createsUntil time.Time
}

// turnOf returns nil unless the cache shows the node as gated. The lock must be held, so that no [firstPods.forget] is missed.
func (f *firstPods) turnOf(name string) (*turn, *view.Node) {
	in, node := f.State.Get().Input(), f.Caches.Nodes.Get("", name)
	if in == nil || node == nil || !in.Gate.Closes(&node.Node) {
		return nil, nil
	}
	if f.nodes[name] == nil {
		f.nodes[name] = &turn{openFrom: map[config.Key]time.Time{}}
	}
	return f.nodes[name], node
}

// beginCreate reports whether a pod may be created. If so, [firstPods.endCreate] must follow.
func (f *firstPods) beginCreate(name string, daemonSet config.Key) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	t, node := f.turnOf(name)
	if t == nil {
		return false
	}
	if predatesPatch(node, t.opening) || !t.stuck && f.dueToOpen(node) {
		t.turnedAway = true
		return false
	}
	t.openFrom[daemonSet] = time.Now().Add(longestCreate)
	return true
}

// dueToOpen is for a node that the opener has yet to look at. Only the opener has the clocks, so no timeout counts.
func (f *firstPods) dueToOpen(node *view.Node) bool {
	d := Decide(f.gather(f.State.Get(), node))
	return d.Open && d.Cause != CauseTimeout
}

func (f *firstPods) endCreate(name string, daemonSet config.Key, created bool) {
	f.change(name, func(t *turn) {
		if delete(t.openFrom, daemonSet); created {
			t.openFrom[daemonSet] = time.Now().Add(watchLag)
		}
	})
}

// beginOpening returns the time from which the node may be opened, which may be zero. Unless
// it is the turn of the creates, it lets none begin on this version of the node.
func (f *firstPods) beginOpening(node *view.Node) (from time.Time) {
	f.change(node.Name, func(t *turn) {
		if time.Now().Before(t.createsUntil) {
			from = t.createsUntil
			return
		}
		t.opening = node.ResourceVersion
		for daemonSet, at := range t.openFrom {
			if !f.hasReadyPod(node, daemonSet) {
				from = view.Latest(from, at)
			}
		}
	})
	return from
}

// hasReadyPod ends the wait. We take a kubelet to be slower than a watch, so that most nodes open with no delay.
func (f *firstPods) hasReadyPod(node *view.Node, daemonSet config.Key) bool {
	return slices.ContainsFunc(f.Caches.Own(daemonSet).PodsOn(node.Name), func(pod *view.Pod) bool {
		return pod.Controller.Name == daemonSet.Name && pod.Serving()
	})
}

// staysGated lets creates begin again, on a node that is not due to open.
func (f *firstPods) staysGated(name string) {
	f.change(name, func(t *turn) { *t = turn{openFrom: t.openFrom} })
}

// failsToOpen lets creates begin although the node is due to open.
func (f *firstPods) failsToOpen(name string) {
	f.change(name, func(t *turn) {
		if t.turnedAway {
			t.createsUntil = time.Now().Add(createsTurn)
		}
		t.opening, t.stuck, t.turnedAway = "", true, false
	})
}

func (f *firstPods) change(name string, edit func(*turn)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if t, _ := f.turnOf(name); t != nil {
		edit(t)
	}
}

// forget must be called once the cache shows that the node is open or gone.
func (f *firstPods) forget(name string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.nodes, name)
}

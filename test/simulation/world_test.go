// Package simulation runs the real controllers, with their caches, workers and
// pod writer, against a model of a cluster: by scripts, and by seeded chance.
//
// Time is that of a [synctest] bubble. One goroutine plays the apiserver and all
// its other clients. It does one thing at a time, and after each it waits until
// the controllers have done all that they can, so a seed always gives the same run.
package simulation

import (
	"container/heap"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing/synctest"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

const namespace = "ns"

// world is the truth, and everyone who acts on it.
type world struct {
	*rand.Rand
	start  time.Time
	agenda agenda
	events int // that have been put on the agenda

	api        apiserver
	controller *controller // nil while none runs
	builtin    bool
	gate       config.Gate
	nodes      []*node
	sets       []*daemonSet
	pullers    []*puller
	edits      int // of the ConfigMap

	// jittery worlds have delays that vary, and are now and then long.
	jittery bool
	faults  faults
	// disturbedAt is the last time at which the controller was kept from seeing or acting.
	disturbedAt time.Time
	// Each of these is when that last happened.
	controllerSince, regateEditedAt, nodeLeftAt, bypassAt time.Time
	bypassEnd                                             time.Time

	broken string // the first promise that was
	trace  []line
}

// faults are those of the whole cluster, each until a time.
type faults struct {
	// outage makes every pod unready, and admission refuses every pod.
	outage, admission, registry time.Time
	// Admission refuses to delete a pod, to update one, or only to remove its scheduling gate or its owner.
	deletes, updates, ungates, disowns time.Time
	// Admission refuses to change a DaemonSet, but for its status and in a dry run.
	daemonSets time.Time
	// slowRequests holds up each request of ours for 100 ms, and slowBuiltin each write of the built-in controller for 2 s.
	slowRequests, slowBuiltin time.Time
	// The monitor answers no check, or fails each one. Without credentials, no image can be pulled or used.
	monitor, falseAlarm, credentials time.Time
	// requests fail, or lose their reply, by chance.
	requests time.Time
}

func (w *world) lasts(until time.Time) bool { return time.Now().Before(until) }

func newWorld(seed uint64) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 1)), start: time.Now(), builtin: true, gate: config.DefaultGate()}
	w.api = apiserver{
		nodes: newTable(w, &corev1.Node{}), pods: newTable(w, &corev1.Pod{}), csiNodes: newTable(w, &storagev1.CSINode{}),
		daemonSets: newTable(w, &appsv1.DaemonSet{}), revisions: newTable(w, &appsv1.ControllerRevision{}), holders: newTable(w, &corev1.PodTemplate{}),
		foreignSets: newTable(w, &appsv1.DaemonSet{}), foreignPods: newTable(w, &corev1.Pod{}),
		version: 1, called: make(chan struct{}, 1),
	}
	return w
}

func pick[T any](w *world, choices ...T) T { return choices[w.IntN(len(choices))] }
func (w *world) oneIn(n int) bool          { return w.IntN(n) == 0 }

// maxDelay bounds one request, and how far a cache is behind.
const maxDelay = time.Second

// delay is how long one message takes.
func (w *world) delay() time.Duration {
	switch {
	case !w.jittery:
		return time.Millisecond
	case w.oneIn(25):
		return time.Duration(w.Int64N(int64(maxDelay)))
	default:
		return time.Duration(w.IntN(6)) * time.Millisecond
	}
}

type event struct {
	at     time.Time
	order  int
	action func()
}

// agenda is a heap of what is to happen.
type agenda []event

func (a agenda) Len() int      { return len(a) }
func (a agenda) Swap(i, j int) { a[i], a[j] = a[j], a[i] }
func (a agenda) Less(i, j int) bool {
	return a[i].at.Before(a[j].at) || a[i].at.Equal(a[j].at) && a[i].order < a[j].order
}
func (a *agenda) Push(e any) { *a = append(*a, e.(event)) }
func (a *agenda) Pop() any {
	last := (*a)[len(*a)-1]
	*a = (*a)[:len(*a)-1]
	return last
}

func (w *world) at(t time.Time, action func()) {
	// Without a limit, a controller that never comes to rest would only make the run slow.
	w.events++
	if w.events > 20000*(len(w.nodes)+1) {
		w.breaks("Quiet", "the cluster does not come to rest")
	}
	heap.Push(&w.agenda, event{t, w.events, action})
}

func (w *world) after(d time.Duration, action func()) { w.at(time.Now().Add(d), action) }

// pass lets time go by, unless a promise breaks.
func (w *world) pass(d time.Duration) {
	over := false
	w.after(d, func() { over = true })
	timer := time.NewTimer(d)
	defer timer.Stop()
	for !over && w.broken == "" {
		synctest.Wait()
		w.takeCalls()
		if wait := time.Until(w.agenda[0].at); wait > 0 {
			timer.Reset(wait)
			select {
			case <-timer.C:
			case <-w.api.called:
			}
			continue
		}
		heap.Pop(&w.agenda).(event).action()
	}
}

// passUntil lets time go by until done reports nothing left to wait for, and returns what is left at the limit.
func (w *world) passUntil(limit time.Duration, left func() string) string {
	for end, step := time.Now().Add(limit), 2*time.Second; w.broken == "" && left() != "" && time.Now().Before(end); step = min(step*3/2, time.Minute) {
		w.pass(step)
	}
	return left()
}

type line struct {
	at   time.Duration
	text func() string
	// told lines are the controller's events, which scripts print.
	told bool
}

func (w *world) note(format string, args ...any) {
	if w.broken == "" {
		w.trace = append(w.trace, line{at: time.Since(w.start), text: func() string { return fmt.Sprintf(format, args...) }})
	}
}

func (w *world) traceText() string {
	var b strings.Builder
	for _, l := range w.trace {
		fmt.Fprintf(&b, "%12s  %s\n", l.at.Truncate(time.Millisecond), w.readable(l.text()))
	}
	return b.String()
}

var podName = regexp.MustCompile(`pod (agent|csi)-\w+`)

// readable puts the releases' names in place of their hashes, and leaves out the random part of a pod's name.
func (w *world) readable(text string) string {
	text = podName.ReplaceAllString(text, "pod $1-*")
	for _, set := range w.sets {
		for id, name := range set.revisionNames {
			text = strings.ReplaceAll(text, id, name)
		}
	}
	return text
}

func find[T any](all []*T, matches func(*T) bool) *T {
	if i := slices.IndexFunc(all, matches); i >= 0 {
		return all[i]
	}
	return nil
}

func count[T any](all []*T, matches func(*T) bool) int {
	total := 0
	for _, one := range all {
		if matches(one) {
			total++
		}
	}
	return total
}

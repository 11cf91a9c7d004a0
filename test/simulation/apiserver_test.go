package simulation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
)

// apiserver stores objects, and serves the controller's requests and watches. An object is never changed once it is stored.
type apiserver struct {
	version    int
	nodes      *table[*corev1.Node]
	csiNodes   *table[*storagev1.CSINode]
	pods       *table[*corev1.Pod]
	daemonSets *table[*appsv1.DaemonSet]
	revisions  *table[*appsv1.ControllerRevision]
	holders    *table[*corev1.PodTemplate]
	// These are in the other team's namespace.
	foreignSets *table[*appsv1.DaemonSet]
	foreignPods *table[*corev1.Pod]

	// The rest is shared with the controller's goroutines.
	mu     sync.Mutex
	calls  []*call
	told   []told
	called chan struct{}
	state  *corev1.ConfigMap
	writes int
}

type object interface {
	comparable
	runtime.Object
	metav1.Object
}

// table is the objects of one kind, and the controller's watch of them.
type table[T object] struct {
	w       *world
	blank   T
	objects map[string]T
	changes int
	watcher *watcher
}

func newTable[T object](w *world, blank T) *table[T] {
	return &table[T]{w: w, blank: blank, objects: map[string]T{}}
}

func (t *table[T]) nextVersion(o T) {
	t.changes++
	t.w.api.version++
	o.SetResourceVersion(strconv.Itoa(t.w.api.version))
}

// put stores an object that nobody else holds yet.
func (t *table[T]) put(o T) T {
	kind := watch.Modified
	if t.nextVersion(o); o.GetUID() == "" {
		kind = watch.Added
		o.SetUID(types.UID(fmt.Sprintf("%08d", t.w.api.version)))
		o.SetCreationTimestamp(stamp(time.Now()))
	}
	t.objects[o.GetName()] = o
	t.tell(kind, o)
	return o
}

// remove takes a copy of the object, which gets the version of its deletion.
func (t *table[T]) remove(o T) {
	t.nextVersion(o)
	delete(t.objects, o.GetName())
	t.tell(watch.Deleted, o)
}

func (t *table[T]) get(name string) (T, error) {
	o, found := t.objects[name]
	if !found {
		return o, apierrors.NewNotFound(schema.GroupResource{}, name)
	}
	return o, nil
}

// stamp is a time as the API stores it.
func stamp(t time.Time) metav1.Time { return metav1.NewTime(t.Truncate(time.Second)) }

func conflict(name string) error {
	return apierrors.NewConflict(schema.GroupResource{}, name, errors.New("the object has been modified"))
}

// stream delivers things in order, each after a delay.
type stream struct{ last time.Time }

func (s *stream) send(w *world, deliver func()) {
	if due := time.Now().Add(w.delay()); due.After(s.last) {
		s.last = due
	}
	w.at(s.last, deliver)
}

type watcher struct {
	stream
	events chan watch.Event
}

func (w *watcher) ResultChan() <-chan watch.Event { return w.events }
func (w *watcher) Stop()                          {}

func (t *table[T]) tell(kind watch.EventType, o T) {
	if to := t.watcher; to != nil {
		to.send(t.w, func() {
			if to == t.watcher {
				to.events <- watch.Event{Type: kind, Object: o}
			}
		})
	}
}

// watch streams the objects, and then their changes. It is called while the world stands still.
func (t *table[T]) watch() (watch.Interface, error) {
	t.watcher = &watcher{events: make(chan watch.Event, len(t.objects)+1)}
	for _, name := range slices.Sorted(maps.Keys(t.objects)) {
		t.watcher.events <- watch.Event{Type: watch.Added, Object: t.objects[name]}
	}
	end := t.blank.DeepCopyObject().(T)
	end.SetResourceVersion(strconv.Itoa(t.w.api.version))
	end.SetAnnotations(map[string]string{metav1.InitialEventsAnnotationKey: "true"})
	t.watcher.events <- watch.Event{Type: watch.Bookmark, Object: end}
	return t.watcher, nil
}

// call is one request of the controller's.
type call struct {
	ctx context.Context
	// key orders calls that are made at the same moment.
	key   string
	serve func() error
	reply chan error
}

// request runs serve in the world's own goroutine, when the request arrives.
func request[T any](ctx context.Context, w *world, key string, serve func() (T, error)) (T, error) {
	var result, none T
	c := &call{ctx: ctx, key: key, reply: make(chan error, 1), serve: func() (err error) {
		result, err = serve()
		return err
	}}
	w.api.post(func() { w.api.calls = append(w.api.calls, c) })
	select {
	case err := <-c.reply:
		if err != nil {
			return none, err
		}
		return result, nil
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// write is a request that counts against the Quiet promise.
func write[T any](ctx context.Context, w *world, key string, serve func() (T, error)) (T, error) {
	return request(ctx, w, key, func() (T, error) {
		w.api.writes++
		return serve()
	})
}

func (a *apiserver) post(change func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	change()
	select {
	case a.called <- struct{}{}:
	default:
	}
}

// takeCalls puts on the agenda what the controller has sent. It must be at rest.
func (w *world) takeCalls() {
	calls, events := w.api.calls, w.api.told
	w.api.calls, w.api.told = nil, nil
	slices.SortStableFunc(events, func(a, b told) int { return cmp.Compare(a.about, b.about) })
	for _, e := range events {
		w.hear(e)
	}
	slices.SortStableFunc(calls, func(a, b *call) int { return cmp.Compare(a.key, b.key) })
	// Two workers may ask for the same node, in an order that is not the seed's. So like calls share one fate.
	for len(calls) > 0 {
		alike := calls[:count(calls, func(c *call) bool { return c.key == calls[0].key })]
		calls = calls[len(alike):]
		delay := w.delay()
		if w.lasts(w.faults.slowRequests) {
			delay = 100 * time.Millisecond
		}
		w.after(delay, func() { w.answer(alike) })
	}
}

func (w *world) answer(calls []*call) {
	fails := w.lasts(w.faults.requests) && w.oneIn(3)
	unserved := fails && w.oneIn(2)
	for _, c := range calls {
		switch {
		case c.ctx.Err() != nil:
		case !fails:
			c.reply <- c.serve()
		case unserved:
			c.reply <- apierrors.NewInternalError(errors.New("etcd is away"))
		default:
			_ = c.serve() // the reply is lost
			c.reply <- errors.New("connection reset")
		}
	}
}

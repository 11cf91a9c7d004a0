package untaint

import (
	"context"
	"errors"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
)

// loop is a queue of nodes. No node is synced by two of its workers at once.
type loop struct {
	workqueue.TypedRateLimitingInterface[string]
}

func newLoop(name string) loop {
	// Only a failed patch backs off, and any event of the node cuts that short.
	return loop{workqueue.NewTypedRateLimitingQueueWithConfig(
		workqueue.NewTypedItemExponentialFailureRateLimiter[string](20*time.Millisecond, 10*time.Second),
		workqueue.TypedRateLimitingQueueConfig[string]{Name: name})}
}

// wakeAt syncs a node again at a time, unless that has passed.
func (l loop) wakeAt(name string, at, now time.Time) {
	if at.After(now) {
		l.AddAfter(name, at.Sub(now))
	}
}

// run blocks until ctx has ended and no sync is under way.
func (l loop) run(ctx context.Context, workers int, syncNode func(context.Context, string) error) {
	var running sync.WaitGroup
	for range workers {
		running.Go(func() {
			for name, done := l.Get(); !done; name, done = l.Get() {
				if ctx.Err() == nil {
					l.try(ctx, name, syncNode)
				}
				l.Done(name)
			}
		})
	}
	<-ctx.Done()
	l.ShutDown()
	running.Wait()
}

func (l loop) try(ctx context.Context, name string, syncNode func(context.Context, string) error) {
	const patchTimeout = 30 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patchTimeout)
	defer cancel()
	err := syncNode(ctx, name)
	if err == nil || apierrors.IsNotFound(err) {
		l.Forget(name)
		return
	}
	// A refusal has its event.
	if !refused(err) && !apierrors.IsConflict(err) && !errors.Is(ctx.Err(), context.Canceled) {
		klog.FromContext(ctx).Error(err, "Cannot patch the node; will try again", "node", name)
	}
	l.AddRateLimited(name)
}

package caches

import (
	"context"
	"fmt"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metainternal "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	apiwatch "k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/pager"
	"k8s.io/klog/v2"
)

// Object is what a store holds: a pointer to an API object or to a view of one.
type Object interface {
	comparable
	runtime.Object
	metav1.Object
}

// Store is a watched set of objects, each reduced as it arrives.
type Store[T Object] struct {
	informer cache.SharedIndexInformer
	denied   atomic.Pointer[error]
}

// lister is the part of a typed client that a store reads from.
type lister[List runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (List, error)
	Watch(context.Context, metav1.ListOptions) (apiwatch.Interface, error)
}

// from returns the requests for a client's objects. Only the selectors of only are used.
func from[List runtime.Object](client lister[List], only metav1.ListOptions) requests {
	narrow := func(options metav1.ListOptions) metav1.ListOptions {
		options.LabelSelector, options.FieldSelector = only.LabelSelector, only.FieldSelector
		return options
	}
	return requests{
		list: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return client.List(ctx, narrow(options))
		},
		watch: func(ctx context.Context, options metav1.ListOptions) (apiwatch.Interface, error) {
			return client.Watch(ctx, narrow(options))
		},
	}
}

type requests struct {
	list  pager.ListPageFunc
	watch cache.WatchFuncWithContext
}

// source says what to watch, and what to keep of it.
type source[In, T Object] struct {
	requests
	resource  string
	namespace string
	example   In
	// reduce also gets what the store has under that name, which may be zero or a few changes behind.
	reduce   func(object In, stored T) T
	indexers cache.Indexers
	// changed gets a zero before for a new object, and a zero after for one that is gone.
	changed func(before, after T)
	// settled is called when the store has synced, and when a permission goes or comes.
	settled func()
}

func watch[In, T Object](ctx context.Context, run func(func()), src source[In, T]) *Store[T] {
	s, lw := &Store[T]{}, &cache.ListWatch{}
	reduce := func(object In) T { return src.reduce(object, s.Get(object.GetNamespace(), object.GetName())) }
	lw.ListWithContextFunc = func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
		return src.listReduced(ctx, reduce)
	}
	lw.WatchFuncWithContext = func(ctx context.Context, options metav1.ListOptions) (apiwatch.Interface, error) {
		events, err := src.watch(ctx, options)
		if err == nil && s.denied.Swap(nil) != nil && src.settled != nil {
			src.settled()
		}
		return events, err
	}
	s.informer = cache.NewSharedIndexInformer(lw, src.example, 0, src.indexers)

	// These fail only on an informer that has been started.
	utilruntime.Must(s.informer.SetTransform(func(object any) (any, error) {
		if full, ok := object.(In); ok {
			return reduce(full), nil
		}
		return object, nil
	}))
	utilruntime.Must(s.informer.SetWatchErrorHandlerWithContext(func(ctx context.Context, r *cache.Reflector, err error) {
		if !apierrors.IsForbidden(err) {
			cache.DefaultWatchErrorHandler(ctx, r, err)
			return
		}
		denial := fmt.Errorf("no permission to list and watch %s%s", src.resource, in(src.namespace))
		if s.denied.Swap(&denial) == nil {
			// A namespace's denials are reported once for all its resources, by whoever needs them.
			if src.namespace == "" || src.settled == nil {
				klog.FromContext(ctx).Error(denial, "Missing permission; grant it as deploy/install.yaml does")
			}
			if src.settled != nil {
				src.settled()
			}
		}
	}))
	var none T
	_, err := s.informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { src.changed(none, as[T](object)) },
		UpdateFunc: func(before, after any) { src.changed(as[T](before), as[T](after)) },
		DeleteFunc: func(object any) { src.changed(as[T](object), none) },
	})
	utilruntime.Must(err)

	run(func() { s.informer.RunWithContext(ctx) })
	run(func() {
		if s.Wait(ctx) && src.settled != nil {
			src.settled()
		}
	})
	return s
}

// listReduced serves clusters that cannot stream a list. It reduces each page at
// once, and never asks for "any version": a new leader must not act on old pods.
func (src source[In, T]) listReduced(ctx context.Context, reduce func(In) T) (runtime.Object, error) {
	pages := pager.ListPager{PageSize: 200, PageFn: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		page, err := src.list(ctx, options)
		if err != nil {
			return nil, err
		}
		about := as[metav1.ListInterface](page)
		reduced := &metainternal.List{ListMeta: metav1.ListMeta{ResourceVersion: about.GetResourceVersion(), Continue: about.GetContinue()}}
		return reduced, meta.EachListItemWithAlloc(page, func(item runtime.Object) error {
			reduced.Items = append(reduced.Items, reduce(as[In](item)))
			return nil
		})
	}}
	list, _, err := pages.List(ctx, metav1.ListOptions{})
	return list, err
}

func in(namespace string) string {
	if namespace == "" {
		return ""
	}
	return " in namespace " + namespace
}

func as[T any](object any) T {
	if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
		object = tombstone.Obj
	}
	typed, _ := object.(T)
	return typed
}

func all[T Object](objects []any) []T {
	typed := make([]T, len(objects))
	for i, object := range objects {
		typed[i] = as[T](object)
	}
	return typed
}

// Synced reports whether the store has had its first full list, and may still watch.
func (s *Store[T]) Synced() bool { return s.informer.HasSynced() && s.denied.Load() == nil }

// Wait blocks until the store has synced. It reports false if ctx ends first.
func (s *Store[T]) Wait(ctx context.Context) bool {
	select {
	case <-s.informer.HasSyncedChecker().Done():
		return true
	case <-ctx.Done():
		return false
	}
}

func (s *Store[T]) denial() error {
	if err := s.denied.Load(); err != nil {
		return *err
	}
	return nil
}

// Get returns an object, or nil. The namespace is empty for a node.
func (s *Store[T]) Get(namespace, name string) T {
	// An informer's own store returns no errors.
	object, _, _ := s.informer.GetStore().GetByKey(cache.NewObjectName(namespace, name).String())
	return as[T](object)
}

// Latest is Get, unless the store has yet to see our own last write of the object.
func (s *Store[T]) Latest(namespace, name string, written T) T {
	var none T
	if written != none && !s.Shows(written.GetResourceVersion()) {
		return written
	}
	return s.Get(namespace, name)
}

// List returns every object, in any order.
func (s *Store[T]) List() []T { return all[T](s.informer.GetStore().List()) }

func (s *Store[T]) indexed(index, value string) []T {
	// The one error is for an index that does not exist.
	objects, _ := s.informer.GetIndexer().ByIndex(index, value)
	return all[T](objects)
}

// Version is the resource version up to which the store is complete.
func (s *Store[T]) Version() string { return s.informer.GetStore().LastStoreSyncResourceVersion() }

// Shows reports whether the store is complete up to a resource version, or that is empty.
func (s *Store[T]) Shows(version string) bool {
	order, err := resourceversion.CompareResourceVersion(s.Version(), version)
	return version == "" || err == nil && order >= 0
}

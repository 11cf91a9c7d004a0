package testcluster

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/metadata/metadatainformer"
	"k8s.io/client-go/restmapper"
	"k8s.io/client-go/tools/events"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/controller-manager/pkg/informerfactory"
	"k8s.io/kubernetes/pkg/controller/daemon"
	"k8s.io/kubernetes/pkg/controller/garbagecollector"
	"k8s.io/kubernetes/pkg/scheduler"
	"k8s.io/kubernetes/pkg/scheduler/profile"
)

// BuiltinAgent is the user agent of the built-in DaemonSet controller.
const BuiltinAgent = "kube-controller-manager"

// limiter holds a client to a rate only while the cluster has stock rates.
type limiter struct {
	flowcontrol.RateLimiter
	on *atomic.Bool
}

func (l limiter) Wait(ctx context.Context) error {
	if !l.on.Load() {
		return nil
	}
	return l.RateLimiter.Wait(ctx)
}

func (c *Cluster) stockClient(agent string, qps float32, burst int) kubernetes.Interface {
	config := c.configAs(agent)
	config.RateLimiter = limiter{flowcontrol.NewTokenBucketRateLimiter(qps, burst), &c.StockRates}
	return kubernetes.NewForConfigOrDie(config)
}

// startControlPlane uses the settings of kube-scheduler and kube-controller-manager.
func (c *Cluster) startControlPlane() {
	ctx := c.Context
	broadcaster := events.NewBroadcaster(&events.EventSinkImpl{Interface: c.stockClient("kube-scheduler", 50, 100).EventsV1()})
	sched, err := scheduler.New(ctx, c.stockClient("kube-scheduler", 50, 100), c.informers, nil, profile.NewRecorderFactory(broadcaster))
	c.Must(err)
	c.Must(broadcaster.StartRecordingToSinkWithContext(ctx))
	runs := []func(){func() { sched.Run(ctx); broadcaster.Shutdown() }}

	if c.Builtin {
		apps, core := c.informers.Apps().V1(), c.informers.Core().V1()
		builtin, err := daemon.NewDaemonSetsController(ctx, apps.DaemonSets(), apps.ControllerRevisions(), core.Pods(), core.Nodes(),
			c.stockClient(BuiltinAgent, 20, 30), flowcontrol.NewBackOff(time.Second, 15*time.Minute))
		c.Must(err)
		runs = append(runs, func() { builtin.Run(ctx, 2) })
		c.startGarbageCollector()
	}
	c.informers.Start(ctx.Done())
	c.informers.WaitForCacheSync(ctx.Done())
	c.Must(sched.WaitForHandlersSync(ctx))
	for _, run := range runs {
		c.running.Go(run)
	}
}

// startGarbageCollector watches only the kinds that matter here, to start quickly.
func (c *Cluster) startGarbageCollector() {
	ctx, client := c.Context, c.ClientAs("garbage-collector")
	all, err := garbagecollector.GetDeletableResources(ctx, discovery.ToServerResourcesInterfaceWithContext(client.Discovery()))
	c.Must(err)
	ignored := map[schema.GroupResource]struct{}{}
	for resource := range all {
		if !slices.Contains([]string{"pods", "podtemplates", "daemonsets", "controllerrevisions"}, resource.Resource) {
			ignored[resource.GroupResource()] = struct{}{}
		}
	}
	started := make(chan struct{})
	close(started)
	meta := metadata.NewForConfigOrDie(c.Admin())
	collector, err := garbagecollector.NewGarbageCollector(ctx, client, meta,
		restmapper.NewDeferredDiscoveryRESTMapper(memory.NewMemCacheClient(client.Discovery())), ignored,
		informerfactory.NewInformerFactory(c.informers, metadatainformer.NewSharedInformerFactory(meta, 0)), started)
	c.Must(err)
	c.running.Go(func() { collector.Run(ctx, 20, time.Minute) })
	c.running.Go(func() { collector.Sync(ctx, client.Discovery(), 30*time.Second) })
}

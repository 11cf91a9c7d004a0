package main

import (
	"context"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/util/workqueue"

	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
)

const untainterAgent = "untainter"

// untaintPlainly runs the baseline's untainter: one worker with no rate limit,
// which reads from caches and opens a node once both its pods are Ready.
func untaintPlainly(c *tc.Cluster) {
	client, queue := c.ClientAs(untainterAgent), workqueue.NewTyped[string]()
	var mu sync.Mutex
	gated, ready := map[string]*corev1.Node{}, sets.New[string]()
	c.OnNode(func(node *corev1.Node) {
		mu.Lock()
		defer mu.Unlock()
		if delete(gated, node.Name); tc.IsGated(node) {
			gated[node.Name] = node
			queue.Add(node.Name)
		}
	})
	c.OnPod(func(pod *corev1.Pod) {
		mu.Lock()
		defer mu.Unlock()
		if tc.Serves(pod) {
			ready.Insert(pod.GenerateName + pod.Spec.NodeName)
			queue.Add(pod.Spec.NodeName)
		}
	})
	context.AfterFunc(c.Context, queue.ShutDown)
	go func() {
		for name, done := queue.Get(); !done; name, done = queue.Get() {
			mu.Lock()
			node, due := gated[name], ready.HasAll("agent-"+name, "csi-"+name)
			mu.Unlock()
			if node != nil && due {
				// A conflict means that an event of the node is on its way.
				_ = untaint.Remove(c.Context, client, config.DefaultGate(), node)
			}
			queue.Done(name)
		}
	}()
}

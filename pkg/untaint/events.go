package untaint

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

func (c *Controller) event(ctx context.Context, node *view.Node, eventType, reason, message string) {
	level := 0
	if eventType == corev1.EventTypeNormal {
		level = 1
	}
	klog.FromContext(ctx).V(level).Info(reason, "node", node.Name, "message", message)
	c.options.Events.Event(&corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}, eventType, reason, message)
}

func (c *Controller) announce(ctx context.Context, node *view.Node, v *vigil) {
	d := v.decision
	// Until the caches have synced, every old node would seem to have timed out.
	if d.Phase == TimedOut && d.Reason != DaemonSetUnknown && !v.timedOut {
		v.timedOut = true
		c.metrics.timeouts.WithLabelValues(string(d.Reason)).Inc()
		c.event(ctx, node, corev1.EventTypeWarning, "GateTimedOut", string(d.Reason)+": "+d.Message)
	}
	if d.Cause != "" && !d.Open && !v.wouldOpen {
		v.wouldOpen = true
		c.event(ctx, node, corev1.EventTypeNormal, "GateWouldOpen", "Dry run: "+opening(d))
	}
}

func opening(d Decision) string {
	if d.Cause == CauseTimeout {
		return "timed out under onTimeout: remove; " + string(d.Reason) + ": " + d.Message
	}
	return "every required pod is Ready"
}

func (c *Controller) announceOpened(ctx context.Context, node *view.Node, v *vigil) {
	d, eventType := v.decision, corev1.EventTypeWarning
	c.metrics.openings.WithLabelValues(string(d.Cause)).Inc()
	c.metrics.joinToOpen.Observe(time.Since(d.Since).Seconds())
	if d.Cause == CauseReady {
		eventType = corev1.EventTypeNormal
		c.metrics.readyToOpen.Observe(time.Since(v.due).Seconds())
	}
	c.event(ctx, node, eventType, "GateOpened", "Removed the gate: "+opening(d))
}

func (c *Controller) announceRefusal(ctx context.Context, node *view.Node, v *vigil, refusal string) {
	// The subcommands learn of it from the event, which expires.
	if v.refusal != refusal || time.Since(v.refusalTold) > 10*time.Minute {
		v.refusal, v.refusalTold = refusal, time.Now()
		c.event(ctx, node, corev1.EventTypeWarning, names.EventRemovalRefused, refusal)
	}
}

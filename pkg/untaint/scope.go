package untaint

import (
	"context"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/caches"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// scope is what the parts of a controller share.
type scope struct {
	Options
	began   time.Time
	metrics *metrics
	// changed wakes the writer of the report.
	changed chan struct{}
	// refusals has admission's message for each [refusalKey].
	refusals sync.Map
}

type refusalKey struct {
	node      string
	daemonSet config.Key
}

func (s *scope) reportChanged() {
	select {
	case s.changed <- struct{}{}:
	default:
	}
}

// Awaited lists the DaemonSets that some node waits for, with what the state says of them.
func Awaited(current *state.State) []Required {
	var all []Required
	for _, key := range current.Accepted.Awaited() {
		entry, ours := current.Accepted.Find(key)
		all = append(all, Required{
			Key: key, Since: current.Accepted.RequiredSince[key], ByRule: !entry.Required, Foreign: !ours, RollingSince: current.Records[key].RollingSince(),
		})
	}
	return all
}

// InForce is the gate's settings as they apply. Once `release` has been run, no node is gated again.
func InForce(current *state.State) config.Gate {
	gate := current.Accepted.Gate
	if gate.Regate.On() && current.Released() {
		gate.Regate = config.Regate{}
	}
	return gate
}

func (s *scope) sight(required Required) caches.Sighting {
	if required.Foreign {
		return s.Caches.Foreign(required.Key)
	}
	return s.Caches.Own(required.Key)
}

func denialOf(sighting caches.Sighting) string {
	if sighting.Denial == nil {
		return ""
	}
	return "the controller has " + sighting.Denial.Error()
}

func (s *scope) gather(current *state.State, node *view.Node) Snapshot {
	snapshot := Snapshot{
		Now: time.Now(), Gate: InForce(current), Node: node, CSINode: s.Caches.CSINode(node.Name), Required: Awaited(current),
		Began: s.began, RulesSince: current.Accepted.RulesSince, BypassEnd: s.State.BypassEnd(), AcceptedRegate: current.Accepted.Gate.Regate,
	}
	snapshot.DriversLoading = len(snapshot.Gate.Drivers()) > 0 && !s.Caches.CSINodesSynced()
	for i := range snapshot.Required {
		required := &snapshot.Required[i]
		sighting := s.sight(*required)
		if sighting.Synced {
			*required = required.Stored(sighting.DaemonSet)
			required.Pods = sighting.PodsOn(node.Name)
		}
		required.Loading, required.Denial = !sighting.Synced && sighting.Denial == nil, denialOf(sighting)
		if refusal, found := s.refusals.Load(refusalKey{node.Name, required.Key}); found {
			required.Refusal, _ = refusal.(string)
		}
	}
	return snapshot
}

func (s *scope) event(ctx context.Context, node *view.Node, eventType, reason, message string) {
	level := 0
	if eventType == corev1.EventTypeNormal {
		level = 1
	}
	klog.FromContext(ctx).V(level).Info(reason, "node", node.Name, "message", message)
	s.Events.Event(&corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}, eventType, reason, message)
}

// predatesPatch reports whether a node is still as it was when we patched it at a version. An empty version stands for no patch.
func predatesPatch(node *view.Node, patched string) bool {
	order, err := resourceversion.CompareResourceVersion(node.ResourceVersion, patched)
	return err == nil && order <= 0
}

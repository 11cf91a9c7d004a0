package cli

import (
	"context"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// observed is one DaemonSet as the cluster has it.
type observed struct {
	config.DaemonSet
	live *appsv1.DaemonSet // nil if it is not stored
	pods []*view.Pod
}

// observe reads a DaemonSet and the pods that may be its own. A pod that waits
// for the scheduler is on no node yet, so they cannot be listed by node.
func (s *session) observe(ctx context.Context, entry config.DaemonSet) (observed, error) {
	o, err := s.observeKey(ctx, entry.Key())
	o.DaemonSet = entry
	return o, err
}

func (s *session) observeKey(ctx context.Context, key config.Key) (o observed, err error) {
	if o.live, err = existing(s.client.AppsV1().DaemonSets(key.Namespace).Get(ctx, key.Name, metav1.GetOptions{})); err != nil || o.live == nil {
		return o, err
	}
	o.pods, err = view.ListPods(ctx, s.client, key.Namespace, metav1.ListOptions{LabelSelector: metav1.FormatLabelSelector(o.live.Spec.Selector)})
	return o, err
}

// report asks the controller's own planner where a stored DaemonSet stands under a record.
func (s *session) report(ctx context.Context, in *config.Input, o observed, record plan.Record, nodes []*view.Node) (plan.Report, error) {
	snapshot, err := s.snapshot(ctx, in, o, record, nodes)
	if err != nil {
		return plan.Report{}, err
	}
	return plan.Decide(snapshot).Report, nil
}

func (s *session) snapshot(ctx context.Context, in *config.Input, o observed, record plan.Record, nodes []*view.Node) (plan.Snapshot, error) {
	revisions, err := daemon.ListRevisions(ctx, s.client, o.live)
	if err != nil {
		return plan.Snapshot{}, err
	}
	snapshot := new(daemon.Reader).Basis(in.Gate, o.DaemonSet, record, o.live, revisions)
	// Before adoption the DaemonSet is not OnDelete yet, and will be.
	snapshot.Stored.Proven = daemon.Adoption(o.live, time.Now()).Proven.Equal(record.Proven)
	snapshot.Now, snapshot.Sites, snapshot.Whole = time.Now(), plan.SitesOf(nodes, o.pods), true
	snapshot.Drivers = in.DriversOf(o.DaemonSet)
	if len(snapshot.Drivers) > 0 {
		csiNodes, err := s.csiNodes(ctx)
		if err != nil {
			return plan.Snapshot{}, err
		}
		for i := range snapshot.Sites {
			snapshot.Sites[i].CSINode = csiNodes[snapshot.Sites[i].Name]
		}
	}
	return snapshot, nil
}

func (s *session) csiNodes(ctx context.Context) (map[string]*view.CSINode, error) {
	all, err := view.ListCSINodes(ctx, s.client, metav1.ListOptions{})
	byName := map[string]*view.CSINode{}
	for _, csi := range all {
		byName[csi.Name] = csi
	}
	return byName, err
}

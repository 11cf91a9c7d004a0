package cli

import (
	"context"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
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
	o, key := observed{DaemonSet: entry}, entry.Key()
	var err error
	if o.live, err = existing(s.client.AppsV1().DaemonSets(key.Namespace).Get(ctx, key.Name, metav1.GetOptions{})); err != nil || o.live == nil {
		return o, err
	}
	o.pods, err = view.ListPods(ctx, s.client, key.Namespace, metav1.ListOptions{LabelSelector: metav1.FormatLabelSelector(o.live.Spec.Selector)})
	return o, err
}

func (s *session) observeAll(ctx context.Context, in *config.Input) ([]observed, error) {
	all := make([]observed, len(in.DaemonSets))
	for i, entry := range in.DaemonSets {
		var err error
		if all[i], err = s.observe(ctx, entry); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// report asks the controller's own planner where a stored DaemonSet stands under a record.
func (s *session) report(ctx context.Context, in *config.Input, o observed, record plan.Record, nodes []*view.Node) (plan.Report, error) {
	revisions, err := daemon.ListRevisions(ctx, s.client, o.live)
	if err != nil {
		return plan.Report{}, err
	}
	snapshot := new(daemon.Reader).Basis(in.Gate, o.DaemonSet, record, o.live, revisions)
	// Before adoption the DaemonSet is not OnDelete yet, and will be.
	snapshot.Stored.Proven = daemon.Adoption(o.live, time.Now()).Proven.Equal(record.Proven)
	snapshot.Now, snapshot.Sites, snapshot.Whole = time.Now(), plan.SitesOf(nodes, o.pods), true
	snapshot.Drivers = in.DriversOf(o.DaemonSet)
	if len(snapshot.Drivers) > 0 {
		csiNodes, err := s.csiNodes(ctx)
		if err != nil {
			return plan.Report{}, err
		}
		for i := range snapshot.Sites {
			snapshot.Sites[i].CSINode = csiNodes[snapshot.Sites[i].Name]
		}
	}
	return plan.Decide(snapshot).Report, nil
}

func (s *session) csiNodes(ctx context.Context) (map[string]*view.CSINode, error) {
	all, err := view.ListCSINodes(ctx, s.client, metav1.ListOptions{})
	byName := map[string]*view.CSINode{}
	for _, csi := range all {
		byName[csi.Name] = csi
	}
	return byName, err
}

// gatedNode is the gate's own decision on a node.
type gatedNode struct {
	Node string `json:"node"`
	untaint.Decision
}

// judge decides on those of the nodes that are gated, the longest-gated first.
func (s *session) judge(ctx context.Context, accepted *state.Accepted, daemonSets []observed, nodes []*view.Node) ([]gatedNode, error) {
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(n *view.Node) bool { return !accepted.Gate.Closes(&n.Node) })
	if len(nodes) == 0 {
		return []gatedNode{}, nil
	}
	snapshots := map[string]*untaint.Snapshot{}
	for _, node := range nodes {
		snapshots[node.Name] = &untaint.Snapshot{Now: time.Now(), Gate: accepted.Gate, Node: node}
	}
	for _, o := range slices.DeleteFunc(slices.Clone(daemonSets), func(o observed) bool { return !o.Required }) {
		required := untaint.Required{Key: o.Key(), Since: accepted.RequiredSince[o.Key()]}.Stored(o.live)
		for _, site := range plan.SitesOf(nodes, o.pods) {
			if snapshot := snapshots[site.Name]; snapshot != nil {
				required.Pods = site.Pods
				snapshot.Required = append(snapshot.Required, required)
			}
		}
	}
	if len(accepted.Gate.CSIDrivers) > 0 {
		csiNodes, err := s.csiNodes(ctx)
		if err != nil {
			return nil, err
		}
		for name, snapshot := range snapshots {
			snapshot.CSINode = csiNodes[name]
		}
	}
	if err := s.addRefusals(ctx, snapshots); err != nil {
		return nil, err
	}
	var gated []gatedNode
	for _, node := range nodes {
		gated = append(gated, gatedNode{node.Name, untaint.Decide(*snapshots[node.Name])})
	}
	slices.SortStableFunc(gated, func(a, b gatedNode) int { return a.Since.Compare(b.Since) })
	return gated, nil
}

// addRefusals reads, from its events, what only the controller has been told.
func (s *session) addRefusals(ctx context.Context, snapshots map[string]*untaint.Snapshot) error {
	for _, reason := range []string{names.EventPodRefused, names.EventRemovalRefused} {
		selector := fields.Set{"source": names.Program, "involvedObject.kind": "Node", "reason": reason}.String()
		events, err := s.client.CoreV1().Events(metav1.NamespaceDefault).List(ctx, metav1.ListOptions{FieldSelector: selector})
		if apierrors.IsForbidden(err) {
			s.remark("Refusals by admission are not shown: %v", err)
			return nil
		}
		if err != nil {
			return err
		}
		slices.SortStableFunc(events.Items, func(a, b corev1.Event) int { return a.LastTimestamp.Compare(b.LastTimestamp.Time) })
		for _, e := range events.Items {
			snapshot := snapshots[e.InvolvedObject.Name]
			if snapshot == nil || snapshot.Node.UID != e.InvolvedObject.UID {
				continue
			}
			if reason == names.EventRemovalRefused {
				snapshot.RemovalRefused = view.Line(e.Message)
			}
			for i, required := range snapshot.Required {
				if required.Key.String() == e.Annotations[names.DaemonSet] {
					snapshot.Required[i].Refusal = view.Line(e.Message)
				}
			}
		}
	}
	return nil
}

package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/go-logr/logr"
	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/backoff"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// Released is what became of a DaemonSet that was handed back.
type Released struct {
	DaemonSet config.Key `json:"daemonSet"`
	// Strategy is the one that it has now. It is empty if the DaemonSet was gone, or not ours.
	Strategy appsv1.DaemonSetUpdateStrategyType `json:"strategy,omitempty"`
	// Outdated is how many pods the manifest's strategy would restart, if that is why it was withheld.
	Outdated int `json:"outdatedPods,omitempty"`
	// Withheld is that strategy, as JSON.
	Withheld string `json:"withheldStrategy,omitempty"`
}

func (r Released) String() string {
	switch {
	case r.Strategy == "":
		return "nothing to release"
	case r.Outdated > 0:
		return fmt.Sprintf("released, and left OnDelete since %d of its pods are outdated and would restart; to roll them, set spec.updateStrategy to %s",
			r.Outdated, r.Withheld)
	default:
		return fmt.Sprintf("released, with its %s strategy", r.Strategy)
	}
}

// owned returns nil for a DaemonSet that is gone, or not the ConfigMap's.
func owned(ctx context.Context, client kubernetes.Interface, key, configMap config.Key) (*appsv1.DaemonSet, error) {
	ds, err := client.AppsV1().DaemonSets(key.Namespace).Get(ctx, key.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || err == nil && ds.Annotations[names.Owner] != configMap.String() {
		return nil, nil
	}
	return ds, err
}

// Withdraw marks a DaemonSet so that a controller leaves it alone, though the
// ConfigMap with this UID holds it. The controller answers in its record.
func Withdraw(ctx context.Context, client kubernetes.Interface, key, configMap config.Key, uid types.UID) error {
	ds, err := owned(ctx, client, key, configMap)
	if err != nil || ds == nil || uid == "" {
		return err
	}
	mark := patch.Object{"metadata": patch.Object{"annotations": patch.Object{names.Released: uid}}}
	_, err = client.AppsV1().DaemonSets(key.Namespace).Patch(ctx, key.Name, types.MergePatchType, patch.JSON(mark), metav1.PatchOptions{})
	return err
}

// Release hands a DaemonSet back to the built-in controller, restarting no pod.
// It needs only the DaemonSet, and can be repeated after a failure. No
// controller may be writing its pods: see [Withdraw].
func Release(ctx context.Context, client kubernetes.Interface, key, configMap config.Key) (Released, error) {
	result := Released{DaemonSet: key}
	daemonSets := client.AppsV1().DaemonSets(key.Namespace)
	ds, err := owned(ctx, client, key, configMap)
	if err != nil || ds == nil {
		return result, err
	}
	var outdated int
	err = retry.OnError(backoff.Conflicts(), func(err error) bool { return errors.Is(err, errPodChanged) }, func() error {
		outdated, err = settlePods(ctx, client, ds)
		return err
	})
	if err != nil {
		return result, err
	}
	err = client.CoreV1().PodTemplates(key.Namespace).Delete(ctx, names.Holder(key.Name), metav1.DeleteOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return result, err
	}

	strategy := Manifest(ds).Spec.UpdateStrategy
	if outdated > 0 && strategy.Type != appsv1.OnDeleteDaemonSetStrategyType {
		// The manifest may leave the type out, and a patch without it would leave the DaemonSet OnDelete.
		strategy.Type = appsv1.RollingUpdateDaemonSetStrategyType
		result.Outdated, result.Withheld = outdated, string(patch.JSON(strategy))
		strategy = ds.Spec.UpdateStrategy
	}
	conditions := patch.Object{"status": patch.Object{"conditions": othersConditions(ds)}}
	err = retry.RetryOnConflict(backoff.Conflicts(), func() error {
		if ds, err = daemonSets.Patch(ctx, key.Name, types.MergePatchType, patch.JSON(conditions), metav1.PatchOptions{}, "status"); err != nil {
			return err
		}
		ours := func(key, _ string) bool {
			return strings.HasPrefix(key, names.Prefix) && key != names.Released && key != names.AddedToleration
		}
		maps.DeleteFunc(ds.Labels, ours)
		maps.DeleteFunc(ds.Annotations, ours)
		ds, err = daemonSets.Patch(ctx, key.Name, types.JSONPatchType, patch.JSON(patch.Operations{
			patch.Guard(ds.ResourceVersion),
			patch.Set("/metadata/labels", ds.Labels),
			patch.Set("/metadata/annotations", ds.Annotations),
			patch.Set("/spec/updateStrategy", strategy),
		}), metav1.PatchOptions{})
		return err
	})
	if err == nil {
		result.Strategy = ds.Spec.UpdateStrategy.Type
	}
	return result, err
}

// Manifest returns a live DaemonSet as its author would write it, also if we own it.
func Manifest(live *appsv1.DaemonSet) *appsv1.DaemonSet {
	ds := config.Clean(live)
	ds.Spec.Template = storedRevision(live).Template
	var own appsv1.DaemonSetUpdateStrategy
	if json.Unmarshal([]byte(live.Annotations[names.Strategy]), &own) == nil {
		ds.Spec.UpdateStrategy = own
	}
	return ds
}

// errPodChanged means that a node's plan was out of date, and that its pods must be read again.
var errPodChanged = errors.New("they keep changing; try again")

// settlePods leaves no pod held, waiting or pulling, labels the current ones so that the
// built-in controller knows them, and counts the rest. A node whose pods have changed
// since they were read stops no other node, and ends in [errPodChanged].
func settlePods(ctx context.Context, client kubernetes.Interface, ds *appsv1.DaemonSet) (outdated int, err error) {
	selected := metav1.ListOptions{LabelSelector: selectorOf(ds).String()}
	revisions, err := ListRevisions(ctx, client, ds)
	if err != nil {
		return 0, err
	}
	pods, err := view.ListPods(ctx, client, ds.Namespace, selected)
	if err != nil {
		return 0, err
	}
	prePulls, err := view.ListPods(ctx, client, ds.Namespace, metav1.ListOptions{LabelSelector: names.PrePull})
	if err != nil {
		return 0, err
	}
	record := Adoption(ds, metav1.Now().Time)
	record.Proven = record.Proven.Named(plan.RevisionID(ds.Annotations[names.StoredRevision]))
	var reader Reader
	snapshot := reader.Basis(config.Gate{}, config.DaemonSet{Manifest: ds}, record, ds, revisions)
	snapshot.Sites = plan.SitesOf(nil, append(pods, prePulls...))

	jobs, outdated := plan.Release(snapshot)
	writer := podWriter{client: client, daemonSet: ds, cached: func() *appsv1.DaemonSet { return nil }}
	// The caller reports a failure, so the writer need not log it.
	unlogged := logr.NewContext(ctx, logr.Discard())
	var changed error
	for _, job := range jobs {
		switch outcome := writer.do(unlogged, job); {
		case len(outcome.Changed) > 0:
			changed = fmt.Errorf("cannot finish with the pods of node %s: %w", job.Node, errPodChanged)
		case outcome.Failed:
			return 0, fmt.Errorf("on node %s, %s; the command is safe to repeat", job.Node, outcome.Error)
		}
	}
	return outdated, changed
}

// ListRevisions reads the ControllerRevisions that may be a DaemonSet's.
func ListRevisions(ctx context.Context, client kubernetes.Interface, ds *appsv1.DaemonSet) ([]*appsv1.ControllerRevision, error) {
	list, err := client.AppsV1().ControllerRevisions(ds.Namespace).List(ctx, metav1.ListOptions{LabelSelector: selectorOf(ds).String()})
	if err != nil {
		return nil, err
	}
	revisions := make([]*appsv1.ControllerRevision, len(list.Items))
	for i := range list.Items {
		revisions[i] = &list.Items[i]
	}
	return revisions, nil
}

package daemon

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/controller"
	"k8s.io/utils/ptr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// historyKeeper keeps the DaemonSet's ControllerRevisions, where no built-in controller does.
type historyKeeper struct {
	*scope
	object *daemonSetObject
	// version is that of our last write, which the cache must show before the next.
	version string
}

// keep makes one write towards a newest ControllerRevision that matches the DaemonSet.
func (h *historyKeeper) keep(ctx context.Context) error {
	if !h.cache.Revisions.Shows(h.version) {
		return nil
	}
	client := h.Client.AppsV1().ControllerRevisions(h.key.Namespace)
	revisions := h.object.revisions()
	_, matching := h.object.reader.history(h.object.live, revisions)
	next := int64(1)
	if len(revisions) > 0 {
		next = revisions[len(revisions)-1].Revision + 1
	}
	orphan := slices.IndexFunc(revisions, func(r *appsv1.ControllerRevision) bool { return metav1.GetControllerOfNoCopy(r) == nil })

	var written *appsv1.ControllerRevision
	var err error
	switch {
	case orphan >= 0:
		adopted := revisions[orphan].DeepCopy()
		adopted.OwnerReferences = append(adopted.OwnerReferences, controlledBy(h.object.live))
		if err = checkAlive(ctx, h.Client, h.object.live); err == nil {
			written, err = client.Update(ctx, adopted, metav1.UpdateOptions{})
		}
	case len(matching) == 0:
		written, err = h.createRevision(ctx, next)
	case matching[0].Revision < next-1:
		renumbered := matching[0].DeepCopy()
		renumbered.Revision = next
		written, err = client.Update(ctx, renumbered, metav1.UpdateOptions{})
	}
	if err != nil {
		return fmt.Errorf("recording the revision: %w", err)
	}
	if written != nil {
		h.version = written.ResourceVersion
	}
	return nil
}

// createRevision returns nil if it has only stepped aside from a name that is taken.
func (h *historyKeeper) createRevision(ctx context.Context, number int64) (*appsv1.ControllerRevision, error) {
	// kubectl and the built-in controller expect these very bytes: a patch that
	// replaces the template, with its keys sorted.
	var template patch.Object
	if err := json.Unmarshal(patch.JSON(h.object.live.Spec.Template), &template); err != nil {
		return nil, err
	}
	template["$patch"] = "replace"
	hash := controller.ComputeHash(&h.object.live.Spec.Template, h.object.live.Status.CollisionCount)
	revision := &appsv1.ControllerRevision{
		ObjectMeta: metav1.ObjectMeta{
			Name:            h.key.Name + "-" + hash,
			Labels:          merged(h.object.live.Spec.Template.Labels, map[string]string{appsv1.ControllerRevisionHashLabelKey: hash}),
			Annotations:     h.object.live.Annotations,
			OwnerReferences: []metav1.OwnerReference{controlledBy(h.object.live)},
		},
		Data:     runtime.RawExtension{Raw: patch.JSON(patch.Object{"spec": patch.Object{"template": template}})},
		Revision: number,
	}
	if h.cache.Revisions.Get(h.key.Namespace, revision.Name) == nil {
		return h.Client.AppsV1().ControllerRevisions(h.key.Namespace).Create(ctx, revision, metav1.CreateOptions{})
	}
	collisions := patch.Object{
		"metadata": patch.Object{"resourceVersion": h.object.live.ResourceVersion},
		"status":   patch.Object{"collisionCount": ptr.Deref(h.object.live.Status.CollisionCount, 0) + 1},
	}
	return nil, h.object.patchStatus(ctx, collisions)
}

// prune deletes the revisions that no pod is of and that are duplicates
// of the current one, or beyond revisionHistoryLimit. It returns when to try again, or zero.
func (h *historyKeeper) prune(ctx context.Context, sites []plan.Site) (again time.Time) {
	old := h.object.revisions()
	_, matching := h.object.reader.history(h.object.live, old)
	if len(matching) == 0 {
		return time.Time{}
	}
	old = slices.DeleteFunc(old, func(r *appsv1.ControllerRevision) bool { return slices.Contains(matching, r) })
	surplus := len(old) - int(ptr.Deref(h.object.live.Spec.RevisionHistoryLimit, 0))
	if surplus <= 0 && len(matching) == 1 {
		return time.Time{}
	}
	inUse := sets.New[string]()
	for _, site := range sites {
		for _, pod := range site.Pods {
			inUse.Insert(pod.Labels[appsv1.ControllerRevisionHashLabelKey])
		}
	}
	used := func(r *appsv1.ControllerRevision) bool {
		return inUse.Has(hashOf(r)) && hashOf(r) != hashOf(matching[0])
	}
	old = slices.DeleteFunc(old, used)
	for _, revision := range slices.Concat(old[:max(0, min(surplus, len(old)))], slices.DeleteFunc(slices.Clone(matching[1:]), used)) {
		err := h.Client.AppsV1().ControllerRevisions(h.key.Namespace).Delete(ctx, revision.Name, *metav1.NewPreconditionDeleteOptions(string(revision.UID)))
		if err != nil && !apierrors.IsNotFound(err) {
			klog.FromContext(ctx).Error(err, "Cannot delete an old revision; will try again", "revision", revision.Name)
			return time.Now().Add(5 * time.Second)
		}
	}
	return time.Time{}
}

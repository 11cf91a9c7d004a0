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
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/controller"
	"k8s.io/utils/ptr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// keepHistory makes one write towards a newest ControllerRevision that matches
// the DaemonSet. Like pruneHistory, it runs only where no built-in controller does.
func (w *worker) keepHistory(ctx context.Context) error {
	if !w.cache.Revisions.Shows(w.historyVersion) {
		return nil
	}
	client := w.options.Client.AppsV1().ControllerRevisions(w.key.Namespace)
	revisions := ownedRevisions(w.live, w.cache.Revisions.List())
	_, matching := w.reader.history(w.live, revisions)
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
		adopted.OwnerReferences = append(adopted.OwnerReferences, controlledBy(w.live))
		if err = checkAlive(ctx, w.options.Client, w.live); err == nil {
			written, err = client.Update(ctx, adopted, metav1.UpdateOptions{})
		}
	case len(matching) == 0:
		written, err = w.createRevision(ctx, next)
	case matching[0].Revision < next-1:
		renumbered := matching[0].DeepCopy()
		renumbered.Revision = next
		written, err = client.Update(ctx, renumbered, metav1.UpdateOptions{})
	}
	if err != nil {
		return fmt.Errorf("recording the revision: %w", err)
	}
	if written != nil {
		w.historyVersion = written.ResourceVersion
	}
	return nil
}

// createRevision returns nil if it has only stepped aside from a name that is taken.
func (w *worker) createRevision(ctx context.Context, number int64) (*appsv1.ControllerRevision, error) {
	// kubectl and the built-in controller expect these very bytes: a patch that
	// replaces the template, with its keys sorted.
	var template patch.Object
	if err := json.Unmarshal(patch.JSON(w.live.Spec.Template), &template); err != nil {
		return nil, err
	}
	template["$patch"] = "replace"
	hash := controller.ComputeHash(&w.live.Spec.Template, w.live.Status.CollisionCount)
	revision := &appsv1.ControllerRevision{
		ObjectMeta: metav1.ObjectMeta{
			Name:            w.key.Name + "-" + hash,
			Labels:          merged(w.live.Spec.Template.Labels, map[string]string{appsv1.ControllerRevisionHashLabelKey: hash}),
			Annotations:     w.live.Annotations,
			OwnerReferences: []metav1.OwnerReference{controlledBy(w.live)},
		},
		Data:     runtime.RawExtension{Raw: patch.JSON(patch.Object{"spec": patch.Object{"template": template}})},
		Revision: number,
	}
	if w.cache.Revisions.Get(w.key.Namespace, revision.Name) == nil {
		return w.options.Client.AppsV1().ControllerRevisions(w.key.Namespace).Create(ctx, revision, metav1.CreateOptions{})
	}
	collisions := patch.Object{
		"metadata": patch.Object{"resourceVersion": w.live.ResourceVersion},
		"status":   patch.Object{"collisionCount": ptr.Deref(w.live.Status.CollisionCount, 0) + 1},
	}
	return nil, w.patchStatus(ctx, collisions)
}

func (w *worker) patchStatus(ctx context.Context, body patch.Object) error {
	stored, err := w.options.Client.AppsV1().DaemonSets(w.key.Namespace).Patch(ctx, w.key.Name, types.MergePatchType, patch.JSON(body), metav1.PatchOptions{}, "status")
	if err == nil {
		w.written = stored
		w.setDue = time.Now()
	}
	return err
}

// pruneHistory deletes the revisions that no pod is of and that are duplicates
// of the current one, or beyond revisionHistoryLimit.
func (w *worker) pruneHistory(ctx context.Context, sites []plan.Site) {
	old := ownedRevisions(w.live, w.cache.Revisions.List())
	_, matching := w.reader.history(w.live, old)
	if len(matching) == 0 {
		return
	}
	old = slices.DeleteFunc(old, func(r *appsv1.ControllerRevision) bool { return slices.Contains(matching, r) })
	surplus := len(old) - int(ptr.Deref(w.live.Spec.RevisionHistoryLimit, 0))
	if surplus <= 0 && len(matching) == 1 {
		return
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
		err := w.options.Client.AppsV1().ControllerRevisions(w.key.Namespace).Delete(ctx, revision.Name, *metav1.NewPreconditionDeleteOptions(string(revision.UID)))
		if err != nil && !apierrors.IsNotFound(err) {
			klog.FromContext(ctx).Error(err, "Cannot delete an old revision; will try again", "revision", revision.Name)
			w.wantWhole(time.Now().Add(5*time.Second), true)
			return
		}
	}
}

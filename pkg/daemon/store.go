package daemon

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// store writes the DaemonSet, if it is not as the manifest and the record say.
func (w *worker) store(ctx context.Context, gate config.Gate, entry config.DaemonSet) error {
	record, _ := w.record()
	before := w.live
	wanted := w.storedForm(gate, entry.Manifest, record.Proven)
	client := w.options.Client.AppsV1().DaemonSets(w.key.Namespace)
	var stored *appsv1.DaemonSet
	var err error
	if before == nil {
		stored, err = client.Create(ctx, wanted, metav1.CreateOptions{})
	} else {
		if err := checkOwnable(before, entry.Manifest, w.options.ConfigMap); err != nil {
			return blocker{err}
		}
		operations := w.differences(wanted, record.Proven)
		if len(operations) == 0 {
			return nil
		}
		operations = append(operations, patch.Guard(before.ResourceVersion))
		stored, err = client.Patch(ctx, w.key.Name, types.JSONPatchType, patch.JSON(operations), metav1.PatchOptions{})
	}
	if err != nil {
		return fmt.Errorf("storing the DaemonSet: %w", err)
	}
	w.live, w.written, w.answered = stored, stored, ""
	if before != nil && tolerates(before, gate) && !tolerates(stored, gate) {
		w.withdrawn = time.Now()
	}
	w.announceStore(ctx, before, record.Proven)
	if rendered := w.reader.template(stored).own; !rendered.Equal(record.Proven) {
		return w.save(ctx, record.Respell(rendered))
	}
	return nil
}

func tolerates(ds *appsv1.DaemonSet, gate config.Gate) bool {
	return scheduling.Tolerates(ds.Spec.Template.Spec.Tolerations, &gate.Taint)
}

// storedForm is the manifest as we store it: OnDelete, so that the built-in
// controller never rolls it, and with the proven template.
func (w *worker) storedForm(gate config.Gate, manifest *appsv1.DaemonSet, proven *plan.Revision) *appsv1.DaemonSet {
	ds := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Name: manifest.Name}, Spec: manifest.Spec}
	ds.Spec.Template = proven.Template
	ds.Spec.UpdateStrategy = appsv1.DaemonSetUpdateStrategy{Type: appsv1.OnDeleteDaemonSetStrategyType}
	ds.Spec.RevisionHistoryLimit = new(ptr.Deref(manifest.Spec.RevisionHistoryLimit, 10))

	labels, annotations := w.othersMetadata()
	ds.Labels = merged(labels, manifest.Labels, map[string]string{names.Managed: "true"})
	ds.Annotations = merged(annotations, manifest.Annotations, map[string]string{
		names.Owner:          w.options.ConfigMap.String(),
		names.StoredRevision: string(proven.ID),
		names.Strategy:       string(patch.JSON(manifest.Spec.UpdateStrategy)),
		names.ManifestKeys: string(patch.JSON(manifestKeys{
			Labels: slices.Sorted(maps.Keys(manifest.Labels)), Annotations: slices.Sorted(maps.Keys(manifest.Annotations)),
		})),
	})
	keepFromInstallers(ds.Annotations)
	if gate.Placement == config.PlacementBuiltin && !tolerates(ds, gate) {
		ds.Spec.Template.Spec.Tolerations = append(slices.Clone(ds.Spec.Template.Spec.Tolerations), gate.Toleration())
		ds.Annotations[names.AddedToleration] = gate.Taint.Key
	}
	return ds
}

// manifestKeys lets a label or an annotation that leaves the manifest leave the DaemonSet.
type manifestKeys struct {
	Labels      []string `json:"labels,omitempty"`
	Annotations []string `json:"annotations,omitempty"`
}

// othersMetadata is the live labels and annotations that are not ours to decide.
func (w *worker) othersMetadata() (labels, annotations map[string]string) {
	if w.live == nil {
		return nil, nil
	}
	labels, annotations = maps.Clone(w.live.Labels), maps.Clone(w.live.Annotations)
	var last manifestKeys
	// Without the list, everything stays.
	_ = json.Unmarshal([]byte(annotations[names.ManifestKeys]), &last)
	for _, key := range last.Labels {
		delete(labels, key)
	}
	// kubectl apply --prune deletes only what has its annotation.
	for _, key := range append(last.Annotations, corev1.LastAppliedConfigAnnotation, names.AddedToleration, names.Released) {
		delete(annotations, key)
	}
	if annotations[names.Request] == w.answered {
		delete(annotations, names.Request)
	}
	return labels, annotations
}

// keepFromInstallers stops the old installer from deleting what has left its source.
func keepFromInstallers(annotations map[string]string) {
	annotations["helm.sh/resource-policy"] = "keep"
	annotations["kustomize.toolkit.fluxcd.io/prune"] = "disabled"
	addOption := func(key, option string) {
		options := strings.FieldsFunc(annotations[key], func(r rune) bool { return r == ',' || r == ' ' })
		name, _, _ := strings.Cut(option, "=")
		if !slices.Contains(options, option) {
			options = slices.DeleteFunc(options, func(o string) bool { return strings.HasPrefix(o, name+"=") })
			annotations[key] = strings.Join(append(options, option), ",")
		}
	}
	addOption("argocd.argoproj.io/sync-options", "Prune=false")
	addOption("argocd.argoproj.io/sync-options", "Delete=false")
	addOption("argocd.argoproj.io/compare-options", "IgnoreExtraneous")
}

func merged(layers ...map[string]string) map[string]string {
	all := map[string]string{}
	for _, layer := range layers {
		maps.Copy(all, layer)
	}
	return all
}

// differences replaces the template whole. Server-side apply would leave the
// old installer co-owner, and a field dropped from the manifest would stay.
func (w *worker) differences(wanted *appsv1.DaemonSet, proven *plan.Revision) patch.Operations {
	live := w.live
	var operations patch.Operations
	add := func(same bool, operation func() patch.Operation) {
		if !same {
			operations = append(operations, operation())
		}
	}
	add(maps.Equal(live.Labels, wanted.Labels), func() patch.Operation { return patch.Set("/metadata/labels", wanted.Labels) })
	add(maps.Equal(live.Annotations, wanted.Annotations), func() patch.Operation { return patch.Set("/metadata/annotations", wanted.Annotations) })
	add(live.Spec.UpdateStrategy.Type == wanted.Spec.UpdateStrategy.Type,
		func() patch.Operation { return patch.Set("/spec/updateStrategy", wanted.Spec.UpdateStrategy) })
	add(live.Spec.MinReadySeconds == wanted.Spec.MinReadySeconds,
		func() patch.Operation { return patch.Set("/spec/minReadySeconds", wanted.Spec.MinReadySeconds) })
	add(ptr.Equal(live.Spec.RevisionHistoryLimit, wanted.Spec.RevisionHistoryLimit),
		func() patch.Operation {
			return patch.Set("/spec/revisionHistoryLimit", wanted.Spec.RevisionHistoryLimit)
		})
	add(w.reader.template(live).own.Equal(proven) && equality.Semantic.DeepEqual(live.Spec.Template.Spec.Tolerations, wanted.Spec.Template.Spec.Tolerations),
		func() patch.Operation { return patch.Set("/spec/template", wanted.Spec.Template) })
	return operations
}

func (w *worker) announceStore(ctx context.Context, before *appsv1.DaemonSet, proven *plan.Revision) {
	eventType, reason, message := corev1.EventTypeNormal, "", ""
	switch {
	case before == nil:
		reason, message = "Created", fmt.Sprintf("Created from ConfigMap %s, at revision %s", w.options.ConfigMap, proven.ID)
	case before.Annotations[names.Owner] == "":
		reason, message = "Adopted", fmt.Sprintf("Adopted by ConfigMap %s, at revision %s", w.options.ConfigMap, proven.ID)
	case before.Generation != w.live.Generation && drifted(before, proven):
		eventType, reason = corev1.EventTypeWarning, "DriftReverted"
		message = fmt.Sprintf("Reverted a change by %s; make changes in ConfigMap %s", lastWriter(before), w.options.ConfigMap)
	default:
		return
	}
	klog.FromContext(ctx).Info(message)
	w.options.Events.Event(w.live, eventType, reason, message)
}

// drifted tells another's change from one of ours that was waiting to be stored.
func drifted(ds *appsv1.DaemonSet, proven *plan.Revision) bool {
	return ds.Spec.UpdateStrategy.Type != appsv1.OnDeleteDaemonSetStrategyType ||
		ds.Annotations[names.StoredRevision] == string(proven.ID) && !storedRevision(ds).Equal(proven)
}

// lastWriter is the field manager, other than us, that last wrote to the spec.
// One that only removed a field leaves no trace.
func lastWriter(ds *appsv1.DaemonSet) string {
	writer, at := "an unknown writer", time.Time{}
	for _, entry := range ds.ManagedFields {
		if entry.Manager != names.Program && entry.Subresource == "" && entry.Time != nil && !entry.Time.Time.Before(at) &&
			entry.FieldsV1 != nil && strings.Contains(string(entry.FieldsV1.GetRawBytes()), `"f:spec"`) {
			writer, at = entry.Manager, entry.Time.Time
		}
	}
	return writer
}

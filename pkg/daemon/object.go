package daemon

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	extensions "k8s.io/api/extensions/v1beta1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// daemonSetObject reads and writes the DaemonSet itself, and its holder.
type daemonSetObject struct {
	*scope
	reader Reader
	// live is the DaemonSet as of the last refresh or store, or nil.
	live   *appsv1.DaemonSet
	holder types.UID
	// Our own last writes, which stand in for the caches until those show them.
	written       *appsv1.DaemonSet
	writtenHolder *corev1.PodTemplate

	withdrawn time.Time // when the template last stopped tolerating the gate
	answered  string    // the request annotation that a whole plan has seen
}

func (d *daemonSetObject) latest() *appsv1.DaemonSet {
	return d.cache.DaemonSets.Latest(d.key.Namespace, d.key.Name, d.written)
}

func (d *daemonSetObject) refresh() *appsv1.DaemonSet {
	d.live = d.latest()
	return d.live
}

func (d *daemonSetObject) revisions() []*appsv1.ControllerRevision {
	return ownedRevisions(d.live, d.cache.Revisions.List())
}

// store writes the DaemonSet, if it is not the manifest with the proven template.
// It returns that template as the apiserver has stored it.
func (d *daemonSetObject) store(ctx context.Context, gate config.Gate, manifest *appsv1.DaemonSet, proven *plan.Revision) (*plan.Revision, error) {
	before := d.live
	wanted := d.storedForm(gate, manifest, proven)
	client := d.Client.AppsV1().DaemonSets(d.key.Namespace)
	var stored *appsv1.DaemonSet
	var err error
	if before == nil {
		wanted.Annotations[appsv1.DeprecatedTemplateGeneration] = strconv.FormatInt(d.unusedGeneration(wanted), 10)
		stored, err = client.Create(ctx, wanted, metav1.CreateOptions{})
	} else {
		if err := checkOwnable(before, manifest, d.ConfigMap); err != nil {
			return nil, blocker{err}
		}
		operations := d.differences(wanted, proven)
		if len(operations) == 0 {
			return proven, nil
		}
		operations = append(operations, patch.Guard(before.ResourceVersion))
		stored, err = client.Patch(ctx, d.key.Name, types.JSONPatchType, patch.JSON(operations), metav1.PatchOptions{})
	}
	if err != nil {
		return nil, fmt.Errorf("storing the DaemonSet: %w", err)
	}
	d.live, d.written, d.answered = stored, stored, ""
	if before != nil && tolerates(before, gate) && !tolerates(stored, gate) {
		d.withdrawn = time.Now()
	}
	d.announceStore(ctx, before, proven)
	return d.reader.template(stored).own, nil
}

// unusedGeneration is a template generation that no pod of an earlier DaemonSet of this name has.
// The apiserver would start again at 1, and an orphan with that label would pass for up to date.
func (d *daemonSetObject) unusedGeneration(ds *appsv1.DaemonSet) int64 {
	var used []string
	// The cache may not show the last pods of the DaemonSet that we knew.
	if d.written != nil {
		used = append(used, d.written.Annotations[appsv1.DeprecatedTemplateGeneration])
	}
	selector := selectorOf(ds)
	for _, pod := range d.cache.Pods.List() {
		if selector.Matches(labels.Set(pod.Labels)) {
			used = append(used, pod.Labels[extensions.DaemonSetTemplateGenerationKey])
		}
	}
	var highest int64
	for _, text := range used {
		// Anyone can write a label, and one that is out of range must not overflow the count.
		if generation, err := strconv.ParseInt(text, 10, 32); err == nil {
			highest = max(highest, generation)
		}
	}
	return highest + 1
}

func (d *daemonSetObject) patchStatus(ctx context.Context, body patch.Object) error {
	stored, err := d.Client.AppsV1().DaemonSets(d.key.Namespace).Patch(ctx, d.key.Name, types.MergePatchType, patch.JSON(body), metav1.PatchOptions{}, "status")
	if err == nil {
		d.written = stored
	}
	return err
}

// event logs a message, and puts it on the DaemonSet if that exists.
func (d *daemonSetObject) event(ctx context.Context, eventType, reason, message string) {
	klog.FromContext(ctx).Info(message)
	if d.live != nil {
		d.Events.Event(d.live, eventType, reason, message)
	}
}

func tolerates(ds *appsv1.DaemonSet, gate config.Gate) bool {
	return scheduling.Tolerates(ds.Spec.Template.Spec.Tolerations, &gate.Taint)
}

// storedForm is the manifest as we store it: OnDelete, so that the built-in
// controller never rolls it, and with the proven template.
func (d *daemonSetObject) storedForm(gate config.Gate, manifest *appsv1.DaemonSet, proven *plan.Revision) *appsv1.DaemonSet {
	ds := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Name: manifest.Name}, Spec: manifest.Spec}
	ds.Spec.Template = proven.Template
	ds.Spec.UpdateStrategy = appsv1.DaemonSetUpdateStrategy{Type: appsv1.OnDeleteDaemonSetStrategyType}
	ds.Spec.RevisionHistoryLimit = new(ptr.Deref(manifest.Spec.RevisionHistoryLimit, 10))

	labels, annotations := d.othersMetadata()
	ds.Labels = merged(labels, manifest.Labels, map[string]string{names.Managed: "true"})
	ds.Annotations = merged(annotations, manifest.Annotations, map[string]string{
		names.Owner:          d.ConfigMap.String(),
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
func (d *daemonSetObject) othersMetadata() (labels, annotations map[string]string) {
	if d.live == nil {
		return nil, nil
	}
	labels, annotations = maps.Clone(d.live.Labels), maps.Clone(d.live.Annotations)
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
	if annotations[names.Request] == d.answered {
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
func (d *daemonSetObject) differences(wanted *appsv1.DaemonSet, proven *plan.Revision) patch.Operations {
	live := d.live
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
	add(d.reader.template(live).own.Equal(proven) && equality.Semantic.DeepEqual(live.Spec.Template.Spec.Tolerations, wanted.Spec.Template.Spec.Tolerations),
		func() patch.Operation { return patch.Set("/spec/template", wanted.Spec.Template) })
	return operations
}

func (d *daemonSetObject) announceStore(ctx context.Context, before *appsv1.DaemonSet, proven *plan.Revision) {
	eventType, reason, message := corev1.EventTypeNormal, "", ""
	switch {
	case before == nil:
		reason, message = "Created", fmt.Sprintf("Created from ConfigMap %s, at revision %s", d.ConfigMap, proven.ID)
	case before.Annotations[names.Owner] == "":
		reason, message = "Adopted", fmt.Sprintf("Adopted by ConfigMap %s, at revision %s", d.ConfigMap, proven.ID)
	case before.Generation != d.live.Generation && drifted(before, proven):
		eventType, reason = corev1.EventTypeWarning, "DriftReverted"
		message = fmt.Sprintf("Reverted a change by %s; make changes in ConfigMap %s", lastWriter(before), d.ConfigMap)
	default:
		return
	}
	d.event(ctx, eventType, reason, message)
}

// drifted tells another's change from a restart, and from one of ours that was waiting to be stored.
func drifted(ds *appsv1.DaemonSet, proven *plan.Revision) bool {
	return ds.Spec.UpdateStrategy.Type != appsv1.OnDeleteDaemonSetStrategyType ||
		ds.Annotations[names.StoredRevision] == string(proven.ID) && !storedRevision(ds).Equal(withRestartOf(proven, &ds.Spec.Template))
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

package daemon

import (
	"cmp"
	"encoding/json"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// Reader turns a DaemonSet and its ControllerRevisions into what the planner
// takes. It hashes each template once. Its zero value is ready to use.
type Reader struct {
	live      template
	liveOf    templateKey
	revisions map[types.UID]template
}

// templateKey changes with a DaemonSet's template, and not with its status. It
// has the size because a newer apiserver adds defaults within one generation.
type templateKey struct {
	uid             types.UID
	generation      int64
	size            int
	addedToleration string
}

// template is a stored template, as it is and without the toleration that we added.
type template struct{ exact, own *plan.Revision }

func readTemplate(spec *corev1.PodTemplateSpec, annotations map[string]string) template {
	t := template{exact: plan.NewRevision(spec)}
	t.own = t.exact
	tolerations := spec.Spec.Tolerations
	if last := len(tolerations) - 1; last >= 0 && tolerations[last].Key != "" && tolerations[last].Key == annotations[names.AddedToleration] {
		own := *spec
		own.Spec.Tolerations = tolerations[:last]
		t.own = plan.NewRevision(&own)
	}
	return t
}

func storedRevision(ds *appsv1.DaemonSet) *plan.Revision {
	return readTemplate(&ds.Spec.Template, ds.Annotations).own
}

func (r *Reader) template(ds *appsv1.DaemonSet) template {
	key := templateKey{ds.UID, ds.Generation, ds.Spec.Template.Size(), ds.Annotations[names.AddedToleration]}
	if key.uid == "" || key != r.liveOf {
		r.live, r.liveOf = readTemplate(&ds.Spec.Template, ds.Annotations), key
	}
	return r.live
}

// history reads the revisions, and returns those that match the DaemonSet, the newest first.
func (r *Reader) history(ds *appsv1.DaemonSet, revisions []*appsv1.ControllerRevision) (map[string]*plan.Revision, []*appsv1.ControllerRevision) {
	byHash, read := map[string]*plan.Revision{}, map[types.UID]template{}
	var matching []*appsv1.ControllerRevision
	live := r.template(ds).exact
	for _, revision := range slices.Backward(revisions) {
		t, known := r.revisions[revision.UID]
		if !known {
			var recorded appsv1.DaemonSet
			if json.Unmarshal(revision.Data.Raw, &recorded) != nil {
				continue
			}
			// A ControllerRevision has the annotations that its DaemonSet had.
			t = readTemplate(&recorded.Spec.Template, revision.Annotations)
		}
		read[revision.UID] = t
		if hash := hashOf(revision); hash != "" {
			byHash[hash] = t.own
		}
		if t.exact.Equal(live) {
			matching = append(matching, revision)
		}
	}
	r.revisions = read
	return byHash, matching
}

func hashOf(revision *appsv1.ControllerRevision) string {
	return revision.Labels[appsv1.ControllerRevisionHashLabelKey]
}

// selectorOf cannot fail for a stored DaemonSet, whose selector has been validated.
func selectorOf(ds *appsv1.DaemonSet) labels.Selector {
	selector, err := metav1.LabelSelectorAsSelector(ds.Spec.Selector)
	if err != nil {
		return labels.Nothing()
	}
	return selector
}

// ownedRevisions picks a DaemonSet's revisions, and the orphans that it would adopt, the oldest first.
func ownedRevisions(ds *appsv1.DaemonSet, all []*appsv1.ControllerRevision) []*appsv1.ControllerRevision {
	selector := selectorOf(ds)
	owned := slices.DeleteFunc(slices.Clone(all), func(r *appsv1.ControllerRevision) bool {
		return !metav1.IsControlledBy(r, ds) && (metav1.GetControllerOfNoCopy(r) != nil || !selector.Matches(labels.Set(r.Labels)))
	})
	slices.SortFunc(owned, func(a, b *appsv1.ControllerRevision) int {
		return cmp.Or(cmp.Compare(a.Revision, b.Revision), cmp.Compare(a.Name, b.Name))
	})
	return owned
}

// Basis is a snapshot of a stored DaemonSet, but for its time, sites, drivers and holder.
// It takes the built-in controller to be present.
func (r *Reader) Basis(gate config.Gate, entry config.DaemonSet, record plan.Record, live *appsv1.DaemonSet, revisions []*appsv1.ControllerRevision) plan.Snapshot {
	history, matching := r.history(live, ownedRevisions(live, revisions))
	snapshot := plan.Snapshot{
		Gate: gate, Rollout: entry.Rollout, Strategy: entry.Manifest.Spec.UpdateStrategy,
		MinReady: time.Duration(entry.Manifest.Spec.MinReadySeconds) * time.Second,
		Builtin:  true, Record: record, TemplateWaits: AwaitsRollback(record, entry), History: history,
		Stored: plan.Stored{
			Name: live.Name, UID: live.UID, Created: live.CreationTimestamp.Time, Selector: selectorOf(live),
			Constraints: scheduling.For(&live.Spec.Template.Spec),
			Proven:      r.template(live).own.Equal(record.Proven) && live.Spec.UpdateStrategy.Type == appsv1.OnDeleteDaemonSetStrategyType,
			Observed:    live.Status.ObservedGeneration >= live.Generation,
			Generation:  live.Annotations[appsv1.DeprecatedTemplateGeneration],
			Paused:      live.Annotations[names.Paused] == "true",
			Request:     plan.ParseRequest(live.Annotations[names.Request]),
		},
	}
	if len(matching) > 0 {
		snapshot.Stored.Hash = hashOf(matching[0])
	}
	return snapshot
}

// StoredRevisions lists the templates that a DaemonSet has had and that its ControllerRevisions still hold, the newest first.
func StoredRevisions(live *appsv1.DaemonSet, revisions []*appsv1.ControllerRevision) []*plan.Revision {
	owned := ownedRevisions(live, revisions)
	byHash, _ := new(Reader).history(live, owned)
	var stored []*plan.Revision
	for _, revision := range slices.Backward(owned) {
		if template := byHash[hashOf(revision)]; template != nil {
			stored = append(stored, template)
		}
	}
	return stored
}

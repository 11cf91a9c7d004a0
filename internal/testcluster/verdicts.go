package testcluster

// This file holds the watcher to Fair, Caught and Restored. It goes by pods, nodes
// and the DaemonSet's conditions, as a user could, and knows a revision by its image.

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// life is what one pod went through, by the watcher's clock.
type life struct {
	uid           types.UID
	image         string
	born, deleted time.Time
	// failingSince is set while the pod crash-loops or has no room.
	failingSince time.Time
	// readyAt is when it first served, and readyVersion the version at which it did.
	readyAt      time.Time
	readyVersion uint64
	// servedLast is set if the pod was Ready when it was last seen before its deletion.
	servedLast bool
}

// report is a turn that a DaemonSet's conditions have reported.
type report struct {
	version uint64
	at      time.Time
	// stored is the DaemonSet's image then, and input what the user wanted.
	stored  string
	input   config.DaemonSet
	message string
}

type verdicts struct {
	lives map[string][]*life // by node, the oldest first
	// rollbacks and completions have yet to be checked.
	rollbacks, completions []report
	aborted                bool
	// failed is set while the DaemonSet reports a failed release, and storedAt is when it got its image.
	failed   bool
	stored   string
	storedAt time.Time
	previous string
}

func (v *verdicts) podChanged(node string, pod *corev1.Pod, gone bool) {
	now := time.Now()
	i := slices.IndexFunc(v.lives[node], func(l *life) bool { return l.uid == pod.UID })
	if i < 0 {
		i, v.lives[node] = len(v.lives[node]), append(v.lives[node], &life{uid: pod.UID, image: Image(pod), born: now})
	}
	l := v.lives[node][i]
	if gone || pod.DeletionTimestamp != nil {
		l.deleted = cmp.Or(l.deleted, now)
		return
	}
	l.servedLast = Serves(pod)
	if l.servedLast && l.readyAt.IsZero() {
		l.readyAt, l.readyVersion = now, version(pod)
	}
	crashing := slices.ContainsFunc(pod.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool { return s.State.Waiting != nil })
	noRoom := slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return strings.Contains(c.Message, "Insufficient") })
	l.failingSince = cmp.Or(l.failingSince, now)
	if !crashing && !noRoom {
		l.failingSince = time.Time{}
	}
}

func condition(ds *appsv1.DaemonSet, kind appsv1.DaemonSetConditionType) appsv1.DaemonSetCondition {
	if ds != nil {
		if i := slices.IndexFunc(ds.Status.Conditions, func(c appsv1.DaemonSetCondition) bool { return c.Type == kind }); i >= 0 {
			return ds.Status.Conditions[i]
		}
	}
	return appsv1.DaemonSetCondition{}
}

func (v *verdicts) daemonSetChanged(before, ds *appsv1.DaemonSet, input config.DaemonSet) {
	image := ds.Spec.Template.Spec.Containers[0].Image
	if image != v.stored {
		v.previous, v.stored, v.storedAt = v.stored, image, time.Now()
	}
	v.aborted = v.aborted || strings.HasPrefix(ds.Annotations[names.Request], "abort:") || strings.HasPrefix(ds.Annotations[names.Request], "undo:")
	failure, rolledOut := condition(ds, "RolloutFailed"), condition(ds, "RolledOut")
	v.failed = failure.Status == corev1.ConditionTrue
	if before == nil || input.Manifest == nil {
		return
	}
	if failure.Reason == "RolledBack" && condition(before, "RolloutFailed").Reason != failure.Reason {
		if !v.aborted {
			v.rollbacks = append(v.rollbacks, report{version(ds), time.Now(), image, input, failure.Message})
		}
		v.aborted = false
	}
	if rolledOut.Status == corev1.ConditionTrue && condition(before, "RolledOut").Status != rolledOut.Status && !strings.Contains(rolledOut.Message, "OnDelete") {
		v.completions = append(v.completions, report{version(ds), time.Now(), image, input, rolledOut.Message})
	}
}

// confirmed counts the nodes on which a pod with the image was given up after a deadline, and
// a later pod with another image has been Ready since before a time.
func (v *verdicts) confirmed(image string, deadline time.Duration, readyBefore time.Time, isFailure func(*life) bool) int {
	// The watcher's clock starts and stops a little after the controller's.
	const slack = 2 * time.Second
	nodes := 0
	for _, lives := range v.lives {
		failed := slices.IndexFunc(lives, func(l *life) bool {
			return l.image == image && !l.deleted.IsZero() && l.deleted.Sub(l.born) > deadline-slack && isFailure(l)
		})
		nodes += one(failed >= 0 && slices.ContainsFunc(lives[failed:], func(l *life) bool {
			return l.image != image && !l.readyAt.IsZero() && l.readyAt.Before(readyBefore)
		}))
	}
	return nodes
}

// unfair names the rollbacks for which there was no evidence.
func (p *Promises) unfair(name string, v *verdicts) (found []string) {
	for _, r := range v.rollbacks {
		image := r.input.Manifest.Spec.Template.Spec.Containers[0].Image
		// A pod that lacks its driver is Ready.
		isFailure := func(l *life) bool { return !l.servedLast || len(p.input.Gate.CSIDrivers) > 0 }
		refused := p.cluster.refusedFor() > r.input.Rollout.ProgressDeadline.Duration
		if !refused && !p.faulty.Has(image) && v.confirmed(image, r.input.Rollout.ProgressDeadline.Duration, r.at.Add(time.Second), isFailure) == 0 {
			found = append(found, fmt.Sprintf("Fair: %s was rolled back, and the previous revision has not worked where %s failed: %s", name, image, r.message))
		}
	}
	return found
}

// liveFor reports whether a node is Ready, and has no label or taint that would keep the manifest's pod away.
func (p *Promises) liveFor(node *corev1.Node, ds *appsv1.DaemonSet) bool {
	ready := slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
	spec := &ds.Spec.Template.Spec
	return ready && spec.Affinity == nil && labels.SelectorFromSet(spec.NodeSelector).Matches(labels.Set(node.Labels)) &&
		!slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return !p.input.Gate.Is(t) }) && !p.excused.Has(node.Name)
}

// uncaught names completions that most nodes lacked, and a release that stands though it has failed too often.
func (p *Promises) uncaught(name string, v *verdicts, nodes []*corev1.Node) (found []string) {
	for _, r := range v.completions {
		live, lacking := 0, 0
		for _, node := range nodes {
			served := func(l *life) bool { return l.image == r.stored && l.readyVersion != 0 && l.readyVersion < r.version }
			switch {
			// A node that has changed since, or had only just joined, gets the benefit of the doubt.
			case version(node) >= r.version || node.CreationTimestamp.Add(3*time.Second).After(r.at) || p.excused.Has(node.Name):
				live++
			case p.liveFor(node, r.input.Manifest):
				live++
				lacking += one(!slices.ContainsFunc(v.lives[node.Name], served))
			}
		}
		if 2*lacking > live {
			found = append(found, fmt.Sprintf("Caught: %s was reported complete, and %d of %d live nodes had had no Ready pod of %s", name, lacking, live, r.stored))
		}
	}
	if ds, judged := p.judged(name, v); judged {
		allowed, _ := intstr.GetScaledValueFromIntOrPercent(&ds.Rollout.MaxFailed, len(nodes), false)
		crashed := func(l *life) bool { return !l.failingSince.IsZero() }
		if n := v.confirmed(v.stored, ds.Rollout.ProgressDeadline.Duration, time.Now().Add(-verdictTime(ds)), crashed); n > allowed {
			found = append(found, fmt.Sprintf("Caught: %s has failed on %d nodes where the previous revision works, and still stands", v.stored, n))
		}
	}
	return found
}

// verdictTime is more than a failing pod has to wait for its experiment: its own deadline, that of a fresh pod, and another round's.
func verdictTime(ds *config.DaemonSet) time.Duration {
	return 3*ds.Rollout.ProgressDeadline.Duration + 15*time.Second
}

// judged returns the input of a DaemonSet whose stored image is a release that is being watched.
func (p *Promises) judged(name string, v *verdicts) (*config.DaemonSet, bool) {
	ds, err := p.input.Resolve(name)
	return ds, err == nil && v.previous != "" && !v.failed && !ds.Rollout.Paused && time.Since(v.storedAt) < ds.Rollout.Watch.Duration &&
		ds.Manifest.Spec.UpdateStrategy.Type != appsv1.OnDeleteDaemonSetStrategyType && ds.Manifest.Spec.Template.Spec.Containers[0].Image == v.stored
}

// unrestored names the nodes whose new pod has long been failing, and that were never offered another revision.
func (p *Promises) unrestored(name string, v *verdicts, nodes []*corev1.Node) (found []string) {
	ds, judged := p.judged(name, v)
	for _, node := range nodes {
		lives := v.lives[node.Name]
		first := slices.IndexFunc(lives, func(l *life) bool { return l.image == v.stored })
		if !judged || first < 0 || !p.liveFor(node, ds.Manifest) || first > 0 && !lives[first-1].servedLast {
			continue
		}
		last := lives[len(lives)-1]
		offered := slices.ContainsFunc(lives[first:], func(l *life) bool { return l.image != v.stored })
		if !offered && last.deleted.IsZero() && !last.failingSince.IsZero() && time.Since(last.failingSince) > verdictTime(ds) {
			found = append(found, fmt.Sprintf("Restored: %s has been failing on %s for %s, and the node was offered no other", v.stored, node.Name, time.Since(last.failingSince).Round(time.Second)))
		}
	}
	return found
}

package plan

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// spot is a site with its pods sorted out.
type spot struct {
	*Site
	memo    Memo
	planned bool // this plan has a job for it

	gated  bool
	evicts bool // the gate has the effect NoExecute, which the stored template does not tolerate

	pod     *view.Pod   // the best running pod of the DaemonSet
	held    *view.Pod   // the best running held pod
	extra   []*view.Pod // other running pods, of either
	ended   []*view.Pod
	leaving []*view.Pod // deleted, and perhaps still running
	// unclaimed are orphans that match the selector, pods of ours that no longer
	// do, and pods of an earlier DaemonSet of this name.
	unclaimed []*view.Pod

	assessment
}

func (p *planner) survey(site *Site, s *spot) {
	s.Site, s.memo = site, site.Memo
	if site.Node != nil {
		for i, taint := range site.Node.Spec.Taints {
			if p.Gate.Is(taint) {
				s.gated = true
				s.evicts = s.evicts || taint.Effect == corev1.TaintEffectNoExecute && !p.Stored.Constraints.Tolerates(&site.Node.Spec.Taints[i])
			}
		}
	}
	for _, pod := range site.Pods {
		p.sortPod(s, pod)
	}
	p.updateMemo(s)
}

func (p *planner) sortPod(s *spot, pod *view.Pod) {
	held := pod.Held(p.Stored.Name)
	owned := pod.Controller.UID == p.Stored.UID
	namesake := pod.Controller.Kind == "DaemonSet" && pod.Controller.Name == p.Stored.Name
	orphan := pod.Controller.UID == ""
	if !held && !namesake && !orphan {
		return
	}
	selected := p.Stored.Selector.Matches(labels.Set(pod.Labels))
	switch {
	case orphan && !selected:
	case pod.Terminating():
		if !pod.Terminal() {
			s.leaving = append(s.leaving, pod)
		}
	case !held && (!owned || !selected):
		s.unclaimed = append(s.unclaimed, pod)
	case pod.Terminal():
		s.ended = append(s.ended, pod)
	case held:
		s.keepBest(&s.held, pod)
	default:
		s.keepBest(&s.pod, pod)
	}
}

func (s *spot) keepBest(best **view.Pod, pod *view.Pod) {
	if *best == nil || better(pod, *best) {
		*best, pod = pod, *best
	}
	if pod != nil {
		s.extra = append(s.extra, pod)
	}
}

// better prefers a Ready pod, where upstream would keep the older one regardless.
func better(a, b *view.Pod) bool {
	switch {
	case a.Ready != b.Ready:
		return a.Ready
	case a.Bound != b.Bound:
		return a.Bound
	case !a.CreationTimestamp.Equal(&b.CreationTimestamp):
		return a.CreationTimestamp.Before(&b.CreationTimestamp)
	default:
		return a.Name < b.Name
	}
}

// running lists the pods that are neither deleted nor ended.
func (s *spot) running() []*view.Pod {
	return slices.DeleteFunc(append([]*view.Pod{s.pod, s.held}, s.extra...), func(pod *view.Pod) bool { return pod == nil })
}

func ready(pod *view.Pod) bool { return pod != nil && pod.Ready }

// availableAt is when a Ready pod has been so for minReadySeconds.
func (p *planner) availableAt(pod *view.Pod) time.Time {
	if p.MinReady == 0 {
		return time.Time{}
	}
	return view.EndOfSecond(pod.Changed).Add(p.MinReady)
}

// available does not believe the status of a pod whose kubelet is silent.
func (p *planner) available(s *spot, pod *view.Pod) bool {
	return ready(pod) && !s.Node.Dead && p.reached(p.availableAt(pod))
}

func (p *planner) updateMemo(s *spot) {
	m := &s.memo
	if s.Node == nil || m.Node != s.Node.UID {
		*m = Memo{NextWrite: m.NextWrite, Errors: m.Errors}
	}
	if s.Node == nil {
		if len(s.Pods) == 0 {
			*m = Memo{}
		}
		return
	}
	if m.Fill.Revision != p.Record.Proven.ID || ready(s.pod) {
		m.Fill = Tries{}
	}
	if m.Replace.Revision != p.target.ID || ready(s.pod) && p.runs(s.pod, p.target) {
		m.Replace = Tries{}
	}
	switch {
	case ready(s.pod) || s.pod == nil && !p.provenMeant.Check(&s.Node.Node).Start:
		m.Down = time.Time{}
	case m.Down.IsZero() && s.pod != nil:
		m.Down = s.pod.Changed
	case m.Down.IsZero():
		m.Down = p.Now
	}
	// A node that is in order has no memo at all.
	if m.Node = ""; *m != (Memo{}) {
		m.Node = s.Node.UID
	}
}

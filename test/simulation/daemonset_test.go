package simulation

import (
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// flaw is what is wrong with an image.
type flaw string

const (
	sound    flaw = ""
	crashes  flaw = "crashes"
	late     flaw = "late"     // is Ready for 10 s each time before it crashes
	fades    flaw = "fades"    // stops being Ready after 20 minutes
	picky    flaw = "picky"    // crashes on odd nodes
	missing  flaw = "missing"  // from the registry
	noDriver flaw = "nodriver" // is Ready, and never registers its CSI driver
	refused  flaw = "refused"  // by admission
	rejected flaw = "rejected" // by every kubelet
	// These two work, and fail the checks: always, or once more than three nodes have them.
	leaks          flaw = "leaks"
	leaksUnderLoad flaw = "load"
)

// release is what a template is made from.
type release struct {
	image     string
	cpu       int64  // the request, in thousandths
	pool      string // the one that it selects, if any
	tolerates bool   // the dedicated taint
	critical  bool
}

// strategy is how a manifest asks to be rolled.
type strategy struct {
	surge, onDelete bool
	budget          intstr.IntOrString
	minReady        time.Duration
}

// daemonSet is one DaemonSet: what the user wants of it, and its pods.
type daemonSet struct {
	name string
	release
	strategy
	rollout  config.Rollout
	manifest *appsv1.DaemonSet
	flaws    map[string]flaw // by image
	// restarted is set once somebody has asked for a restart.
	restarted     bool
	revisionNames map[string]string

	templateGeneration int
	pods               map[string][]*pod // by node
	created            int
	quota              quota
	builtin            builtinState
	evidence
}

func (w *world) addSet(name string) *daemonSet {
	set := &daemonSet{
		name: name, release: release{cpu: 500}, strategy: strategy{budget: intstr.FromInt32(1)}, rollout: config.DefaultRollout(),
		flaws: map[string]flaw{}, revisionNames: map[string]string{}, pods: map[string][]*pod{}, builtin: newBuiltinState(), evidence: newEvidence(),
	}
	w.sets = append(w.sets, set)
	return set
}

func (w *world) set(name string) *daemonSet {
	return find(w.sets, func(set *daemonSet) bool { return set.name == name })
}

func (w *world) stored(set *daemonSet) *appsv1.DaemonSet { return w.api.daemonSets.objects[set.name] }

var dedicated = corev1.Taint{Key: "dedicated", Effect: corev1.TaintEffectNoSchedule}

func milliCPU(amount int64) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceCPU: *resource.NewMilliQuantity(amount, resource.DecimalSI)}
}

// render makes the manifest from the release and the strategy.
func (s *daemonSet) render() {
	labels := map[string]string{"app": s.name}
	ds := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Name: s.name, Namespace: namespace}, Spec: appsv1.DaemonSetSpec{
		Selector: &metav1.LabelSelector{MatchLabels: labels}, MinReadySeconds: int32(s.minReady / time.Second),
		Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: corev1.PodSpec{
			Containers: []corev1.Container{{Image: s.image, Resources: corev1.ResourceRequirements{Requests: milliCPU(s.cpu)}}},
		}},
	}}
	spec, suffix := &ds.Spec.Template.Spec, ""
	if s.pool != "" {
		spec.NodeSelector, suffix = map[string]string{"pool": s.pool}, suffix+"-in-"+s.pool
	}
	if s.tolerates {
		spec.Tolerations, suffix = []corev1.Toleration{{Key: dedicated.Key, Operator: corev1.TolerationOpExists}}, suffix+"-tolerant"
	}
	if s.critical {
		spec.PriorityClassName = "system-node-critical"
	}
	switch {
	case s.onDelete:
		ds.Spec.UpdateStrategy.Type = appsv1.OnDeleteDaemonSetStrategyType
	case s.surge:
		ds.Spec.UpdateStrategy.RollingUpdate = &appsv1.RollingUpdateDaemonSet{MaxSurge: new(s.budget)}
	default:
		ds.Spec.UpdateStrategy.RollingUpdate = &appsv1.RollingUpdateDaemonSet{MaxUnavailable: new(s.budget)}
	}
	s.manifest = ds
	s.nameRevision(&ds.Spec.Template, suffix)
	s.noteSettings()
}

// nameRevision is only for traces, which show names in place of hashes.
func (s *daemonSet) nameRevision(template *corev1.PodTemplateSpec, suffix string) {
	s.revisionNames[string(plan.NewRevision(template).ID)] = template.Spec.Containers[0].Image + suffix
}

func (s *daemonSet) revisionNamed(name string) plan.RevisionID {
	for id, known := range s.revisionNames {
		if known == name {
			return plan.RevisionID(id)
		}
	}
	return ""
}

func (w *world) phase(set *daemonSet) (plan.Phase, string) {
	if stored := w.stored(set); stored != nil {
		c := daemon.Condition(stored, daemon.RolledOut)
		return plan.Phase(c.Reason), c.Message
	}
	return "", ""
}

// fits is the simulation's own account of selectors and taints. It returns
// whether a pod may start on the node, and whether one may stay.
func fits(spec *corev1.PodSpec, n *node, passing ...string) (start, stay bool) {
	if pool := spec.NodeSelector["pool"]; pool != "" && pool != n.Labels["pool"] {
		return false, false
	}
	return !slices.ContainsFunc(n.Spec.Taints, func(taint corev1.Taint) bool {
		return !slices.Contains(passing, taint.Key) && !slices.ContainsFunc(spec.Tolerations, func(t corev1.Toleration) bool {
			return t.Key == taint.Key && (t.Effect == "" || t.Effect == taint.Effect)
		})
	}), true
}

// takes reports whether one of our pods of a template could start on the node now.
func (w *world) takes(n *node, ds *appsv1.DaemonSet) bool {
	start, _ := fits(&ds.Spec.Template.Spec, n, w.gate.Taint.Key)
	return start
}

package simulation

import (
	"strconv"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// flaw is what is wrong with a release.
type flaw string

const (
	sound    flaw = ""
	crashes  flaw = "crashes"
	refused  flaw = "refused"  // by admission
	rejected flaw = "rejected" // by the kubelet
)

// release is a template, and how its pods behave.
type release struct {
	*plan.Revision
	flaw        flaw
	constraints scheduling.Constraints
}

// shape is what a release's template is made from.
type shape struct {
	image     string
	flaw      flaw
	pool      string // the one that it selects, if any
	tolerates bool   // the dedicated taint
	critical  bool
}

// daemonSet is one DaemonSet: its manifest, its stored object and its record.
type daemonSet struct {
	name     string
	releases map[plan.RevisionID]*release
	created  int

	shape         shape
	manifest      *release
	surge         bool
	budget        intstr.IntOrString
	minReady      time.Duration
	rollout       config.Rollout
	required      bool
	requiredSince time.Time

	stored     *release
	passesGate bool // the stored template has the gate's toleration
	generation int
	observed   int
	history    map[string]*plan.Revision
	paused     bool
	request    plan.Request

	// record is what a restarted controller reads.
	record plan.Record

	// queued are the built-in controller's creates that have yet to arrive.
	queued   []func()
	queuedAt time.Time

	evidence
}

func (w *world) addSet(name string, first shape) *daemonSet {
	set := &daemonSet{
		name: name, releases: map[plan.RevisionID]*release{}, history: map[string]*plan.Revision{}, evidence: newEvidence(),
		budget: intstr.FromInt32(1), rollout: config.DefaultRollout(), required: true, requiredSince: w.now,
	}
	set.setTemplate(first)
	set.stored, set.generation, set.record = set.manifest, 1, plan.NewRecord(set.manifest.Revision, w.now)
	set.promoted.Insert(set.manifest.ID)
	w.sets = append(w.sets, set)
	w.restart()
	return set
}

func (s *daemonSet) setTemplate(sh shape) {
	template := &corev1.PodTemplateSpec{Spec: corev1.PodSpec{Containers: []corev1.Container{{Image: sh.image + string(sh.flaw)}}}}
	id := sh.image
	if sh.flaw != sound {
		id += "-" + string(sh.flaw)
	}
	if sh.pool != "" {
		id, template.Spec.NodeSelector = id+"-in-"+sh.pool, map[string]string{"pool": sh.pool}
	}
	if sh.tolerates {
		id, template.Spec.Tolerations = id+"-tolerant", []corev1.Toleration{{Key: dedicated.Key, Operator: corev1.TolerationOpExists}}
	}
	if sh.critical {
		id, template.Spec.PriorityClassName = id+"-critical", "system-node-critical"
	}
	r := &release{Revision: plan.NewRevision(template).Named(plan.RevisionID(id)), flaw: sh.flaw, constraints: scheduling.For(&template.Spec)}
	if s.releases[r.ID] == nil {
		s.releases[r.ID] = r
	}
	s.shape, s.manifest = sh, s.releases[r.ID]
}

func (s *daemonSet) uid() types.UID    { return types.UID(s.name) }
func (s *daemonSet) holder() types.UID { return types.UID(names.Holder(s.name)) }

func (s *daemonSet) asController() view.Controller {
	return view.Controller{Kind: "DaemonSet", Name: s.name, UID: s.uid()}
}

func (s *daemonSet) strategy() appsv1.DaemonSetUpdateStrategy {
	if s.surge {
		return appsv1.DaemonSetUpdateStrategy{RollingUpdate: &appsv1.RollingUpdateDaemonSet{MaxSurge: new(s.budget)}}
	}
	return appsv1.DaemonSetUpdateStrategy{RollingUpdate: &appsv1.RollingUpdateDaemonSet{MaxUnavailable: new(s.budget)}}
}

func (s *daemonSet) storedConstraints(gate config.Gate) scheduling.Constraints {
	if s.passesGate {
		return s.stored.constraints.Tolerating(gate.Toleration())
	}
	return s.stored.constraints
}

func (s *daemonSet) hash() string {
	return string(s.stored.ID) + "/" + strconv.FormatBool(s.passesGate)
}

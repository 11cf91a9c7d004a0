// Package untaint keeps the gate: it removes a node's not-ready taint once every
// required pod there is Ready. [Decide] is pure, and shared by the controller,
// the simulation and the subcommands.
package untaint

import (
	"fmt"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// Snapshot is all that the decision for one gated node depends on.
type Snapshot struct {
	Now      time.Time
	Gate     config.Gate
	Node     *view.Node
	CSINode  *view.CSINode // nil if there is none
	Required []Required
	// RemovalRefused is the apiserver's answer, if it refused the last removal.
	RemovalRefused string
}

// Required is a DaemonSet that the gate waits for.
type Required struct {
	Key   config.Key
	Since time.Time // when it became required
	// Known is unset while its namespace cannot be read.
	Known bool
	// UID is empty if it is not stored.
	UID         types.UID
	Constraints scheduling.Constraints
	// Pods are on the node, and may include those of other DaemonSets.
	Pods []*view.Pod
	// Refusal is admission's answer, if it refused the node's last pod.
	Refusal string

	selector *metav1.LabelSelector
}

// Stored fills in what the DaemonSet object says. It may be nil.
func (r Required) Stored(ds *appsv1.DaemonSet) Required {
	r.Known = true
	if ds != nil {
		r.UID, r.Constraints, r.selector = ds.UID, scheduling.For(&ds.Spec.Template.Spec), ds.Spec.Selector
	}
	return r
}

// has reports whether a pod is the DaemonSet's, or is on its way to being so in a hand-over.
func (r Required) has(pod *view.Pod) bool {
	switch {
	case r.UID == "":
		return false
	case pod.Offered && pod.Controller.UID == "":
		selector, err := metav1.LabelSelectorAsSelector(r.selector)
		return err == nil && selector.Matches(labels.Set(pod.Labels))
	default:
		return pod.Controller.UID == r.UID || pod.Held(r.Key.Name)
	}
}

// Phase is the one word for where a gated node stands.
type Phase string

// The phases.
const (
	Blocked         Phase = "Blocked" // waiting will not help
	WaitingForPods  Phase = "WaitingForPods"
	CreationFailing Phase = "CreationFailing"
	Starting        Phase = "Starting"
	CrashLooping    Phase = "CrashLooping"
	TimedOut        Phase = "TimedOut"
	Opening         Phase = "Opening"
)

// Cause is why a gate opens.
type Cause string

// The causes.
const (
	CauseReady   Cause = "Ready"
	CauseTimeout Cause = "Timeout"
)

// Decision is where a gated node stands.
type Decision struct {
	// Cause is set if the gate's conditions for opening hold.
	Cause Cause `json:"cause,omitempty"`
	// Open is set if the taint is to be removed now.
	Open bool `json:"-"`

	Phase   Phase  `json:"phase"`
	Reason  Reason `json:"reason,omitempty"`
	Message string `json:"message"`
	// Since is when the node was gated.
	Since time.Time `json:"since"`
	// Deadline is when it times out if nothing changes. It is zero once every check holds.
	Deadline time.Time `json:"deadline,omitzero"`
	Findings []Finding `json:"checks"`
}

// Finding is the result of the checks on one DaemonSet or one CSI driver.
type Finding struct {
	Subject string `json:"subject"`
	// Held are the facts that hold, up to Failed, the first that does not.
	Held    []string `json:"held,omitempty"`
	Failed  string   `json:"failed,omitempty"`
	Reason  Reason   `json:"reason,omitempty"`
	Message string   `json:"message,omitempty"`
}

// Decide judges a node that carries the gate.
func Decide(snapshot Snapshot) Decision {
	d := Decision{Since: view.Latest(snapshot.Node.CreationTimestamp.Time, snapshot.Node.TaintedLate[snapshot.Gate.Taint.Key])}
	c := newClocks(snapshot)
	first := len(checks)
	for _, required := range snapshot.Required {
		s := newSubject(snapshot, required)
		finding := Finding{Subject: "DaemonSet " + required.Key.String()}
		if s.skipped() {
			finding.Message = "not waited for: " + s.fit.String()
			d.Findings = append(d.Findings, finding)
			continue
		}
		failed, message := s.firstFailure()
		for _, held := range checks[:failed] {
			finding.Held = append(finding.Held, held.fact)
		}
		if failed < len(checks) {
			finding.Failed, finding.Reason, finding.Message = checks[failed].fact, checks[failed].reason, message
		}
		if failed < first {
			first, d.Phase, d.Reason, d.Message = failed, checks[failed].phase, finding.Reason, finding.Subject+": "+message
		}
		c.observe(s, failed < len(checks) && checks[failed].absent)
		d.Findings = append(d.Findings, finding)
	}
	d.checkDrivers(snapshot)
	if d.Reason != "" {
		d.Deadline = c.deadline()
	}
	d.conclude(snapshot)
	return d
}

func (d *Decision) checkDrivers(snapshot Snapshot) {
	const fact = "it is listed in the node's CSINode"
	registered := snapshot.CSINode.DriversOn(snapshot.Node)
	for _, driver := range snapshot.Gate.CSIDrivers {
		finding := Finding{Subject: "CSI driver " + driver, Held: []string{fact}}
		if !slices.Contains(registered, driver) {
			finding.Held, finding.Failed, finding.Reason, finding.Message = nil, fact, DriverNotRegistered, "it has not registered with the kubelet"
			if d.Reason == "" {
				d.Phase, d.Reason, d.Message = Starting, finding.Reason, finding.Subject+": "+finding.Message
			}
		}
		d.Findings = append(d.Findings, finding)
	}
}

func (d *Decision) conclude(snapshot Snapshot) {
	switch {
	case d.Reason == "":
		d.Cause, d.Phase, d.Message = CauseReady, Opening, "every required pod is Ready"
	case snapshot.Now.Before(d.Deadline):
		return
	default:
		d.Phase = TimedOut
		// A timeout says that we looked and found no Ready pod, which we could not.
		if snapshot.Gate.OnTimeout != config.TimeoutRemove || d.Reason == DaemonSetUnknown {
			return
		}
		d.Cause = CauseTimeout
	}
	d.Open = !snapshot.Gate.DryRun
	switch {
	case snapshot.Gate.DryRun && d.Cause == CauseReady:
		d.Phase, d.Reason, d.Message = Blocked, DryRun, "every required pod is Ready, and gate.dryRun is set"
	case d.Open && snapshot.RemovalRefused != "":
		d.Phase, d.Reason, d.Message = Blocked, RemovalRefused, fmt.Sprintf("the taint cannot be removed: %s", snapshot.RemovalRefused)
	}
}

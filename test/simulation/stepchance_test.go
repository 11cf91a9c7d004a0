package simulation

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// stage sets the staging settings, given as the fields of a YAML map in flow style.
func (w *world) stage(set *daemonSet, fields string) {
	if set.manifest == nil {
		set.render()
	}
	manifest := set.manifest.DeepCopy()
	manifest.TypeMeta = metav1.TypeMeta{APIVersion: "apps/v1", Kind: "DaemonSet"}
	in, err := config.Parse(&corev1.ConfigMap{Data: map[string]string{"manifest": string(patch.JSON(manifest)), config.SettingsKey: "rollout: {" + fields + "}"}})
	if err != nil {
		w.breaks("script", "%v", err)
		return
	}
	set.rollout.Staging, set.rollout.PrePull = in.DaemonSets[0].Rollout.Staging, in.DaemonSets[0].Rollout.PrePull
	set.steps.edited = set.steps.name != "" || w.jittery && w.controllerSince != time.Time{}
}

// chooseStaging uses selectors only in a storm, as they may match no node.
func (c *chance) chooseStaging(set *daemonSet) {
	w := c.world
	if !c.staged {
		return
	}
	var steps, windows []string
	for _, selection := range []string{"selector: pool=b", "nodes: 2", "nodes: 50%", "by: zone, nodes: 1", "by: zone"} {
		if w.oneIn(2) && (c.stormy || !strings.HasPrefix(selection, "selector")) {
			steps = append(steps, fmt.Sprintf("{%s, soak: %s, approve: %t}", selection, pick(w, 0, 20*time.Second, 2*c.deadline), w.oneIn(4)))
		}
	}
	for hour := range pick(w, 0, 0, 24) {
		windows = append(windows, fmt.Sprintf(`{from: "%d:50", to: "%d:15"}`, hour, (hour+1)%24))
	}
	fields := fmt.Sprintf("steps: [%s], windows: [%s], prePull: %t", strings.Join(steps, ", "), strings.Join(windows, ", "), w.oneIn(2))
	if w.oneIn(2) {
		fields += ", checks: [{name: errors, interval: 5m, http: {url: 'http://monitor'}}]"
	}
	if c.stormy && w.oneIn(4) {
		fields += ", canarySelector: pool=a"
	}
	w.stage(set, fields)
}

// placeMachine gives a machine what only staged rollouts look at.
func (c *chance) placeMachine(m *machine) {
	if w := c.world; c.staged {
		m.zone, m.arm, m.podLimit = pick(w, "a", "b", "b", "c", ""), w.oneIn(4), w.oneIn(10)
		m.pull = pick(w, 0, 5*time.Second, c.deadline/4)
	}
}

// disturbStaging does something that only matters to a staged rollout.
func (c *chance) disturbStaging(set *daemonSet) {
	switch c.IntN(8) {
	case 0:
		c.chooseStaging(set)
		c.apply(set)
	case 1:
		c.silenceMonitor()
	case 2:
		c.command(set, plan.Undo, "")
	case 3:
		c.newImage(set, pick(c.world, leaks, leaksUnderLoad))
		c.apply(set)
	default:
		c.command(set, plan.Approve, "")
	}
}

func (c *chance) silenceMonitor() {
	c.faults.monitor = time.Now().Add(time.Duration(c.Int64N(int64(3 * c.deadline))))
	c.note("world: the monitor is silent for %s", time.Until(c.faults.monitor))
}

// helpSteps does what a step asks a person to do, and reports whether it asked for anything.
func (c *chance) helpSteps(set *daemonSet) bool {
	phase, message := c.phase(set)
	lost := find(c.nodes, func(n *node) bool {
		return n.dead && strings.Contains(message, " "+n.Name+" (NodeDied") || n.stuck && strings.Contains(message, " "+n.Name+" (OldPodStopping")
	})
	switch {
	case phase == plan.PhaseApproval:
		c.command(set, plan.Approve, "")
	case phase == plan.PhaseStalled && strings.Contains(message, "most of the step's nodes") && lost != nil:
		c.command(set, plan.Skip, lost.Name)
	case phase == plan.PhaseStalled && strings.Contains(message, "skip all steps") && c.stormy:
		c.command(set, plan.Promote, "")
	default:
		return false
	}
	return true
}

// stepsLeft helps a release along, and says where it stands unless it is past its steps.
func (c *chance) stepsLeft(set *daemonSet) string {
	helped := c.helpSteps(set)
	if phase, message := c.phase(set); helped || c.staged && (phase == plan.PhaseCanary || phase == plan.PhaseStepping || phase == plan.PhaseStalled && set.steps.name != "") {
		return message
	}
	return ""
}

package plan

import (
	"slices"
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// driverGrace lets the news reach us that the old pod took its CSI drivers along.
const driverGrace = 2 * time.Second

// expectedDrivers are the CSI drivers that a pod has to register. A held pod has
// none, as the old pod's registration would answer for it.
func (p *planner) expectedDrivers(n *nodeState, pod *view.Pod) []string {
	switch {
	case len(p.Drivers) == 0 || pod == n.held:
		return nil
	// A joining node has had no drivers, but does not open without them.
	case n.gated && p.previous != nil && (p.runs(pod, p.target) || p.restored(n.origin)):
		awaited := p.Gate.DriversFor(&n.Node.Node)
		return slices.DeleteFunc(slices.Clone(p.Drivers), func(driver string) bool { return !slices.Contains(awaited, driver) })
	case p.recentAttempt(n.origin):
		return slices.DeleteFunc(slices.Clone(n.origin.Drivers), func(driver string) bool { return !slices.Contains(p.Drivers, driver) })
	default:
		return nil
	}
}

func (p *planner) bringsDrivers(n *nodeState, pod *view.Pod) bool {
	return len(p.expectedDrivers(n, pod)) > 0
}

func (p *planner) missingDriver(n *nodeState, pod *view.Pod) string {
	for _, driver := range p.expectedDrivers(n, pod) {
		if !slices.Contains(n.CSINode.DriversOn(n.Node), driver) {
			return driver
		}
	}
	return ""
}

// driversInDoubt reports whether the node's drivers may still be those of an old pod that is stopping.
func (p *planner) driversInDoubt(n *nodeState, pod *view.Pod) bool {
	return len(n.leaving) > 0 && p.bringsDrivers(n, pod) && !p.timers.lasted(n.memo.stoppingSince, p.deadline())
}

package plan

import (
	"cmp"
	"fmt"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// diagnose says what a node's new pod is waiting for, in the words of whoever holds it up.
func (p *planner) diagnose(n *nodeState) Note {
	pod := n.newest()
	switch tries := &n.memo.Replace; {
	case n.Node.Dead && n.origin != nil && n.origin.Was == view.WasFailing:
		return n.noting(ReasonNodeNotReady, "the node is not Ready")
	case n.Node.Dead:
		return n.noting(ReasonNodeDied, "the node stopped being Ready after its pod was replaced")
	case p.writesFail(n):
		return n.noting(ReasonWriteFailed, p.recentWriteError(n))
	case n.held == nil && !p.runs(pod, p.target) && tries.Setback != NoSetback && !p.restored(n.origin):
		return n.noting(Reason(tries.Setback), tries.Message)
	case pod == nil && n.memo.Fill.Setback != NoSetback:
		return n.noting(Reason(Refused), n.memo.Fill.Message)
	case n.awaitsStop(pod) && !n.healthOf(pod).working():
		return n.noting(ReasonOldPodStopping, "the old pod is still stopping")
	case pod == nil:
		return n.noting(ReasonPodMissing, "no pod has been created")
	case pod.Trouble != view.NoTrouble:
		return n.noting(Reason(pod.Trouble), pod.Message)
	case !pod.Bound && !pod.Waits:
		return n.noting(ReasonPodStarting, "the pod has not been scheduled")
	case !pod.Ready && tries.Setback == Rejected && p.runs(pod, p.target):
		return n.noting(Reason(Rejected), tries.Message)
	case !pod.Ready:
		return n.noting(ReasonPodStarting, cmp.Or(pod.Message, "the pod is not Ready"))
	case p.missingDriver(n, pod) != "":
		return n.noting(ReasonDriverMissing, fmt.Sprintf("the CSI driver %s is not registered", p.missingDriver(n, pod)))
	case (len(n.extra) > 0 || p.surgeLingers(n)) && p.available(n, pod):
		return n.noting(ReasonSecondPod, "the built-in controller may add a second pod, or has yet to delete it")
	case len(n.leaving) > 0 && p.available(n, pod):
		return n.noting(ReasonOldPodStopping, "a pod that was deleted is still stopping")
	default:
		return n.noting(ReasonPodStarting, "the pod has not been Ready for long enough")
	}
}

func (p *planner) failureMessage(n *nodeState) string {
	return fmt.Sprintf("%s (past the progress deadline of %s)", p.diagnose(n).Message, p.deadline())
}

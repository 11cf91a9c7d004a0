package plan

import appsv1 "k8s.io/api/apps/v1"

// status counts as upstream does, except that a gated node is desired, and that
// a node is judged by its best pod where upstream takes the oldest.
func (p *planner) status(f *fleet) appsv1.DaemonSetStatus {
	var status appsv1.DaemonSetStatus
	if p.Builtin {
		return status
	}
	tally := func(total *int32, holds bool) {
		if holds {
			*total++
		}
	}
	for _, n := range f.nodes {
		occupied := n.pod != nil || n.held != nil || len(n.ended)+len(n.leaving) > 0
		if !p.provenOpen.Check(&n.Node.Node).Start {
			tally(&status.NumberMisscheduled, occupied)
			continue
		}
		status.DesiredNumberScheduled++
		tally(&status.CurrentNumberScheduled, occupied)
		tally(&status.NumberReady, ready(n.pod) || ready(n.held))
		tally(&status.NumberAvailable, p.available(n, n.pod) || p.available(n, n.held))
		tally(&status.UpdatedNumberScheduled, p.runs(n.pod, p.Record.Proven) || p.runs(n.held, p.Record.Proven))
	}
	status.NumberUnavailable = status.DesiredNumberScheduled - status.NumberAvailable
	return status
}

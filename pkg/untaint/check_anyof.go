package untaint

import (
	"slices"
	"strings"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// NoneSelectsNode is the reason of a node that none of a rule's anyOf selects. If one
// does, the node has the reason of the DaemonSet that is nearest to serving it.
const NoneSelectsNode Reason = "NoneSelectsNode"

var anyOfReasons = []advised{
	{NoneSelectsNode, "Give the node the labels that one of these DaemonSets selects, or narrow the rule's `nodes`."},
}

// checkAnyOf holds if any of the rule's DaemonSets serves the node.
func checkAnyOf(snapshot Snapshot, rule config.Rule) result {
	var keys []string
	var members results
	for _, required := range snapshot.Required {
		if slices.Contains(rule.AnyOf, required.Key) {
			keys, members = append(keys, required.Key.String()), append(members, checkDaemonSet(snapshot, required, needBy(rule)))
		}
	}
	subject := "Any of " + strings.Join(keys, ", ")
	if len(members) == 0 {
		return fact(subject, "they have been read", DaemonSetUnknown, "nothing is known of them")
	}
	r := slices.MaxFunc(members, func(a, b result) int { return nearness(a) - nearness(b) })
	switch {
	case r.skipped:
		r.Message = "not waited for: none of them selects the node"
	case r.Reason == NodeIneligible:
		r.Failed, r.Reason, r.Message = "one of them selects the node", NoneSelectsNode, "none of them selects the node, which may get its labels later"
	case r.fails():
		r.Message = r.subject.Key.String() + ": " + r.Message
	default:
		r.Message = r.subject.Key.String() + " is Ready"
	}
	r.Subject, r.unseen = subject, r.fails() && members.some(func(m result) bool { return m.unseen })
	return r
}

// nearness ranks a member by how near it is to serving the node. One that is missing or
// cannot be read comes before one that does not select the node, as it might.
func nearness(member result) int {
	if member.skipped || member.Reason == NodeIneligible {
		return -1
	}
	if member.Reason == GateNotTolerated {
		return UntoleratedTaint.rank()
	}
	return member.Reason.rank()
}

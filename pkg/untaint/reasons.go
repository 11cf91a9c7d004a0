package untaint

import "slices"

// Reason names the first check that a gated node fails.
type Reason string

// The reasons for which a node stays gated though every check holds.
const (
	RemovalRefused Reason = "RemovalRefused"
	DryRun         Reason = "DryRun"
)

// advised is a reason, with what a person should do about it.
type advised struct {
	reason Reason
	advice string
}

// reasons has every reason. Of two checks that fail, the one that comes first here gives the node its reason.
var reasons = slices.Concat(accessReasons, nodeReasons, daemonSetReasons, anyOfReasons, driverReasons, conditionReasons, resourceReasons, []advised{
	{RemovalRefused, "Let the controller's ServiceAccount remove this taint, or gate with a taint that it may remove."},
	{DryRun, "Remove `dryRun: true` from the settings."},
})

// Reasons lists every reason.
func Reasons() []Reason {
	all := make([]Reason, len(reasons))
	for i, r := range reasons {
		all[i] = r.reason
	}
	return all
}

// rank is the reason's place in the list. No reason at all comes last.
func (r Reason) rank() int {
	if i := slices.IndexFunc(reasons, func(a advised) bool { return a.reason == r }); i >= 0 {
		return i
	}
	return len(reasons)
}

// Advice says what a person should do about a node that has this reason.
func (r Reason) Advice() string {
	if i := r.rank(); i < len(reasons) {
		return reasons[i].advice
	}
	return ""
}

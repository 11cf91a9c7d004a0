package plan

import (
	"testing"
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

func TestTheBudgetGivesOutNoMoreSlotsThanItsLimit(t *testing.T) {
	node := func(c cost, works bool) *nodeState {
		n := &nodeState{pod: &view.Pod{Ready: works}, assessment: assessment{cost: c}}
		n.memo.pod.workingSince = since(time.Time{}, works, time.Now())
		return n
	}
	for name, c := range map[string]struct {
		before  budget
		node    *nodeState
		purpose Purpose
		after   budget // the same as before if the node must wait
	}{
		"a free slot":                      {budget{limit: 2, used: 1}, node(free, true), Replace, budget{limit: 2, used: 2, begun: 1, down: 1}},
		"no free slot":                     {budget{limit: 2, used: 2}, node(free, true), Replace, budget{limit: 2, used: 2}},
		"a surge takes no pod":             {budget{limit: 1, surges: true}, node(free, true), Surge, budget{limit: 1, surges: true, used: 1, begun: 1}},
		"a node that is down keeps a slot": {budget{limit: 1, used: 5}, node(down, false), Replace, budget{limit: 1, used: 5, begun: 1}},
		"and waits its turn":               {budget{limit: 1, used: 5, begun: 1}, node(down, false), Replace, budget{limit: 1, used: 5, begun: 1}},
		"a young pod is not free":          {budget{limit: 1, used: 2}, node(down, true), Replace, budget{limit: 1, used: 2}},
		"one fallback at a time": {
			budget{limit: 3, surges: true, used: 1, down: 1}, node(free, true), Replace, budget{limit: 3, surges: true, used: 1, down: 1},
		},
	} {
		got := c.before
		if taken := got.take(c.node, c.purpose); got != c.after || taken != (c.after != c.before) {
			t.Errorf("%s: take gives %t and %+v, want %+v", name, taken, got, c.after)
		}
	}
}

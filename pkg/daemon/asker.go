package daemon

import (
	"context"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/placeholder"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// Checker asks the checks of rollout.checks. It may be called from several goroutines at once.
type Checker interface {
	// Ask returns within the check's timeout.
	Ask(ctx context.Context, check config.Check, subject placeholder.Subject) (result plan.Result, message string)
}

// asker asks a plan's questions, each in a goroutine of its own, so that a slow check holds up no pod.
type asker struct {
	*scope
	// done is called from a question's own goroutine.
	done    func(plan.Answer)
	running sync.WaitGroup
	asking  sets.Set[config.Check]
	// answers has the latest one for each name.
	answers []plan.Answer
}

func (a *asker) start(ctx context.Context, questions []plan.Question) {
	for _, q := range questions {
		if a.asking.Has(q.Check) {
			continue
		}
		a.asking.Insert(q.Check)
		answer := plan.Answer{Check: q.Check, Revision: q.Revision, Asked: time.Now(), Result: plan.NoAnswer, Message: "this program asks no checks"}
		subject := placeholder.Subject{Namespace: a.key.Namespace, DaemonSet: a.key.Name, Revision: string(q.Revision), Step: string(q.Step), Nodes: q.Nodes, Pods: q.Pods}
		a.running.Go(func() {
			if a.Checker != nil {
				answer.Result, answer.Message = a.Checker.Ask(ctx, q.Check, subject)
			}
			a.done(answer)
		})
	}
}

func (a *asker) finish(answer plan.Answer) {
	a.asking.Delete(answer.Check)
	a.metrics.countAnswer(a.key, answer)
	a.answers = append(slices.DeleteFunc(a.answers, func(old plan.Answer) bool { return old.Check.Name == answer.Check.Name }), answer)
}

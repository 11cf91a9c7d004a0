package untaint

import (
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// The reasons of a node that waits for one of its conditions.
const (
	ConditionMissing Reason = "ConditionMissing"
	ConditionNotMet  Reason = "ConditionNotMet"
)

var conditionReasons = []advised{
	{ConditionMissing, "Check that the program which reports this condition runs on the node and tolerates the gate, and check the condition's name under gate.rules."},
	{ConditionNotMet, "`kubectl describe node` shows the condition with its message. Repair the node, or replace it."},
}

func checkCondition(node *view.Node, condition config.Condition) result {
	subject, statement := "Condition "+string(condition.Type), "the node has "+condition.String()
	status := node.Condition(condition.Type)
	if status == "" {
		return fact(subject, statement, ConditionMissing, when(!condition.Accepts(status), "the node does not report it"))
	}
	return fact(subject, statement, ConditionNotMet, when(!condition.Accepts(status), "it is %s, and a rule asks for %s", view.Line(string(status)), condition))
}

package plan

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
)

// Forecast is how a release that changes every pod would pass through today's nodes, if nothing went wrong.
type Forecast struct {
	Steps []ForecastStep
	// NoCanary are the groups of canaryPer that canarySelector leaves out, each as its labels' values with commas between.
	NoCanary []string
	// Shortest adds up those of the steps. Earliest is the end of a release that starts now, which closed windows put off.
	Shortest time.Duration
	Earliest time.Time
}

// ForecastStep is the canary, a step, or the nodes that are left for after the promotion.
type ForecastStep struct {
	Name  StepName
	About string
	// Nodes is how many it updates, and Total how many are updated at its end. Selected is how many it could choose from.
	Nodes, Total, Selected int
	Soak                   time.Duration
	Approve                bool
	// Shortest is its soak, and minReadySeconds for each time that the budget is spent. Pods are taken to start at once.
	Shortest time.Duration
}

// RestStep stands for the nodes that no step covers, where a step's name is expected.
const RestStep StepName = "rest"

type forecaster struct {
	*planner
	Forecast
	nodes   []*nodeState
	reached sets.Set[*nodeState]
	budget  int
}

// Foresee makes the forecast for a whole snapshot. It has no steps if no pod would be replaced.
func Foresee(snapshot Snapshot) Forecast {
	p := newPlanner(&snapshot)
	f := p.assess(p.readNodes())
	c := &forecaster{planner: p, Forecast: Forecast{Earliest: p.Now}, reached: sets.New[*nodeState](), budget: f.budget.limit}
	c.nodes = filter(f.nodes, func(n *nodeState) bool { return n.fit.Start && n.pod != nil && n.progress != setAside })
	if len(c.nodes) == 0 || p.onDelete() {
		return c.Forecast
	}
	if !p.noCanary() {
		c.addCanary(f.desired)
	}
	keys := stepKeys(p.staging.Steps)
	for i, spec := range p.staging.Steps {
		usable, all := nodesByValue(spec, c.nodes), nodesByValue(spec, f.nodes)
		values := valuesOf(usable)
		if len(values) == 0 {
			values = []string{""}
		}
		for _, value := range values {
			named, selected := p.nameStep(i, StepID{keys[i], value}), usable[value]
			updated := c.reach(selected, scale(&spec.Nodes, len(all[value]), true))
			c.add(ForecastStep{Name: named.Name, About: named.About, Nodes: updated, Selected: len(selected), Soak: spec.Soak.Duration, Approve: spec.Approve}, c.rounds(updated))
		}
	}
	if rest := c.reach(c.nodes, len(c.nodes)); rest > 0 {
		c.add(ForecastStep{Name: RestStep, About: "the other nodes, after the promotion", Nodes: rest, Selected: len(c.nodes)}, c.rounds(rest))
	}
	return c.Forecast
}

func (c *forecaster) addCanary(desired int) {
	choices := filter(c.nodes, func(n *nodeState) bool { return c.staging.CanarySelector.Matches(n.Node.Labels) })
	if steps := c.staging.Steps; len(steps) > 0 && c.staging.CanarySelector.IsZero() {
		if values := valuesOf(nodesByValue(steps[0], choices)); len(values) > 0 {
			inFirst := func(n *nodeState) bool { return selects(steps[0], values[0], n) }
			choices = slices.Concat(filter(choices, inFirst), slices.DeleteFunc(slices.Clone(choices), inFirst))
		}
	}
	groups := sets.New[group]()
	for _, n := range choices {
		if !groups.Has(c.groupOf(n)) {
			groups.Insert(c.groupOf(n))
			c.reached.Insert(n)
		}
	}
	for _, left := range sets.List(c.groupsOf(c.nodes).Difference(groups)) {
		c.NoCanary = append(c.NoCanary, string(left))
	}
	others := c.reach(choices, scale(&c.Rollout.CanaryNodes, desired, true))
	about := "one node for each group of canaryPer"
	if groups.Len() <= 1 {
		about = "the first nodes"
	}
	// The others start together with the last group's canary.
	rounds := max(0, groups.Len()-1) + c.rounds(min(1, groups.Len())+others)
	c.add(ForecastStep{Name: CanaryStep, About: about, Nodes: c.reached.Len(), Selected: len(choices), Soak: c.Rollout.CanarySoak.Duration}, rounds)
}

// reach updates the first of some nodes until enough of them are, and returns how many that took.
func (c *forecaster) reach(nodes []*nodeState, enough int) (updated int) {
	lacking := enough - count(nodes, c.reached.Has)
	for _, n := range nodes {
		if updated < lacking && !c.reached.Has(n) {
			c.reached.Insert(n)
			updated++
		}
	}
	return updated
}

func (c *forecaster) rounds(nodes int) int { return (nodes + c.budget - 1) / c.budget }

func (c *forecaster) add(step ForecastStep, rounds int) {
	soak := step.Soak
	// A canary's soak starts when it is Ready, and a step's when its last pod is available.
	if step.Name == CanaryStep && rounds > 0 {
		soak = max(0, soak-c.MinReady)
	}
	for range rounds {
		if windows := c.staging.Windows; !windows.Open(c.Earliest) {
			c.Earliest = windows.NextChange(c.Earliest)
		}
		c.Earliest = c.Earliest.Add(c.MinReady)
	}
	step.Total, step.Shortest = c.reached.Len(), time.Duration(rounds)*c.MinReady+soak
	c.Steps, c.Shortest, c.Earliest = append(c.Steps, step), c.Shortest+step.Shortest, c.Earliest.Add(soak)
}

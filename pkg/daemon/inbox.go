package daemon

import (
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// inbox is how other goroutines tell a worker what has happened.
type inbox struct {
	wake signal

	mu   sync.Mutex
	mail mail
}

type mail struct {
	set      bool // the input, the DaemonSet or what it owns has changed
	nodes    sets.Set[string]
	finished []finished
	answers  []plan.Answer
	ended    []*view.Pod // by a kubelet, and not by being deleted
}

type finished struct {
	job     plan.Job
	outcome plan.Outcome
}

func (in *inbox) post(write func(*mail)) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.mail.nodes == nil {
		in.mail.nodes = sets.New[string]()
	}
	write(&in.mail)
	in.wake.send()
}

func (in *inbox) touchSet()             { in.post(func(m *mail) { m.set = true }) }
func (in *inbox) touchNode(name string) { in.post(func(m *mail) { m.nodes.Insert(name) }) }

func (in *inbox) touchPod(pod *view.Pod) {
	in.post(func(m *mail) {
		if m.nodes.Insert(pod.Node); pod.Terminal() && !pod.Terminating() && pod.PrePull == nil {
			m.ended = append(m.ended, pod)
		}
	})
}

func (in *inbox) finish(job plan.Job, outcome plan.Outcome) {
	in.post(func(m *mail) {
		m.nodes.Insert(job.Node)
		m.finished = append(m.finished, finished{job, outcome})
	})
}

func (in *inbox) answer(answer plan.Answer) {
	in.post(func(m *mail) { m.answers = append(m.answers, answer) })
}

func (in *inbox) take() mail {
	in.mu.Lock()
	defer in.mu.Unlock()
	taken := in.mail
	in.mail = mail{}
	return taken
}
